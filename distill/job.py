"""A run's inputs, fetched and checked before any long work starts."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from distill import plan
from distill.errors import DistillError
from distill.eval.drafting import LOOKUP
from distill.eval.measure import Trial
from distill.files import digest
from distill.hub import locate, sibling_of
from distill.machine import Placement, require_disk, require_memory
from distill.models import require_compatible, tokenizer_of, vocabulary_of
from distill.progress import note
from distill.prompts import Prompt, fitting
from distill.rundir import stored_run
from distill.shape import Shape
from distill.template import Template
from distill.vocab import Vocabulary, mismatches, same_language
from distill.weights import Weights, model_fingerprint

_GUESSED_TOKENS_PER_SECOND = 500  # only to size the cache before anything has been timed


@dataclass(frozen=True)
class Job:
    teacher: Weights
    target: Path | None  # where the user gave one, or the teacher is a GGUF
    start: Weights | None  # the model to align; without one, the teacher is pruned
    shape: Shape  # the student's
    data: list[Prompt]
    prompts: list[Prompt]  # to measure on
    rivals: list[str]
    seconds: float | None
    tokens: int | None
    quant: str
    trial: Trial
    placement: Placement

    @property
    def method(self) -> str:
        return "align" if self.start else "prune"

    def settings(self) -> dict[str, Any]:
        """What must be the same for a folder's finished stages to be reused."""
        return {
            "method": self.method,
            "size": self.shape.parameters,
            "budget": self.seconds,
            "tokens": self.tokens,
            "quant": self.quant,
            "seed": self.trial.seed,
        }

    def fingerprints(self) -> dict[str, Any]:
        return {
            "teacher": model_fingerprint(self.teacher.path),
            "target": self.target and model_fingerprint(self.target),
            "student": self.start and model_fingerprint(self.start.path),
            "data": digest([prompt.messages for prompt in self.data]),
        }

    def require_room(self, out: Path) -> None:
        big, small = self.teacher.shape, self.shape
        way_out = "Use a smaller --size, a smaller teacher, or a larger machine."
        require_memory(plan.run_memory(big, small), "this run", way_out)
        if not stored_run(out):
            tokens = self.tokens or round((self.seconds or 0) * _GUESSED_TOKENS_PER_SECOND)
            require_disk(plan.run_disk(big, small, tokens, converts=self.target is None), out)

    def with_vocabularies_checked(self) -> "Job":
        """Also adds the known off-the-shelf draft to the rivals, if it fits."""
        name = self.target or self.teacher.name
        tokenizer = tokenizer_of(name)
        vocabulary, limit = (
            tokenizer.vocabulary,
            min(self.trial.context, self.teacher.shape.context),
        )
        prompts = fitting(self.prompts, Template(tokenizer), limit - self.trial.max_tokens)
        if self.target and self.target != self.teacher.path:
            _require_same_ids(self.teacher.name, vocabulary, name)
        if self.start and not same_language(
            vocabulary.tokens, vocabulary_of(self.start.path).tokens
        ):
            raise DistillError(
                f"{self.start.name} has another vocabulary than {name}. "
                "Give a --student from the same family, or use --method prune."
            )
        for rival in self.rivals:
            if rival != LOOKUP:
                require_compatible(name, vocabulary, rival)
        rivals = [*self._sibling(vocabulary), *self.rivals, LOOKUP]
        return replace(self, prompts=prompts, rivals=list(dict.fromkeys(rivals)))

    def fetch_weights(self) -> None:
        for weights in filter(None, (self.teacher, self.start)):
            locate(weights.name)
            weights.verify()
        for rival in self.rivals:
            if rival != LOOKUP:
                locate(rival)

    def _sibling(self, vocabulary: Vocabulary) -> list[str]:
        teacher = self.teacher
        sibling = sibling_of(teacher.name) or (
            teacher.gguf and sibling_of(teacher.gguf.get("general.name", ""))
        )
        if not sibling:
            return []
        try:
            if Weights(locate(sibling, weights=False)).shape.parameters >= teacher.shape.parameters:
                return []
            if not (problems := mismatches(vocabulary, vocabulary_of(sibling))):
                locate(sibling)
                return [sibling]
        except DistillError as error:
            problems = [str(error)]
        note(f"The off-the-shelf {sibling} is left out: {problems[0]}")
        return []


def _require_same_ids(teacher: str, vocabulary: Vocabulary, target: str | Path) -> None:
    """The teacher reads text that the target tokenised."""
    own, wanted = vocabulary_of(teacher).tokens, vocabulary.tokens
    if len(wanted) > len(own) or sum(
        a == b for a, b in zip(own, wanted, strict=False)
    ) < 0.99 * len(wanted):
        raise DistillError(
            f"{target} has another vocabulary than {teacher}. "
            "Give the GGUF as --teacher too, or give the model that it was made from."
        )
