"""A run's inputs, fetched and checked before any long work starts."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from distill.data.prompts import Prompt, built_in_prompts, fitting
from distill.data.split import Data
from distill.eval.measure import Trial
from distill.generate.plan import HEAD_SHAPES
from distill.llamacpp.template import Template
from distill.llamacpp.vocab import Vocabulary, mismatches, same_language
from distill.methods.files import require_compatible, tokenizer_of, vocabulary_of
from distill.methods.loading import FILELESS, LOOKUP
from distill.models.locating import locate
from distill.models.weights import Weights, model_fingerprint
from distill.planner.brief import AUTO, Brief
from distill.planner.candidates import Candidate, candidates
from distill.planner.choice import Plan, make_plan
from distill.util.errors import DistillError, DoesNotFit
from distill.util.progress import note


@dataclass(frozen=True)
class Job:
    brief: Brief
    candidate: Candidate
    plan: Plan
    data: Data
    prompts: list[Prompt]  # to measure on
    rivals: list[str]
    trial: Trial
    accumulate: int | None

    @property
    def start(self) -> Weights | None:
        """The smaller model that the draft is made from, if any."""
        return None if self.candidate.source is self.brief.teacher else self.candidate.source

    def settings(self) -> dict[str, Any]:
        """What must be the same for a folder's finished stages to be reused."""
        return _identity(self.candidate) | {
            "budget": self.brief.seconds,
            "tokens": self.brief.tokens,
            "quant": self.brief.quant or AUTO,
            "seed": self.trial.seed,
            "accumulate": self.accumulate,
        }

    def fingerprints(self) -> dict[str, Any]:
        return {
            "teacher": model_fingerprint(self.brief.teacher.path),
            "target": self.brief.target and model_fingerprint(self.brief.target),
            "student": self.start and model_fingerprint(self.start.path),
            "data": self.data.fingerprint,
        }

    def with_vocabularies_checked(self) -> "Job":
        """Also adds the known off-the-shelf draft to the rivals, if it fits."""
        teacher, target = self.brief.teacher, self.brief.target
        name = target or teacher.name
        tokenizer = tokenizer_of(name)
        vocabulary, limit = tokenizer.vocabulary, min(self.trial.context, teacher.shape.context)
        template, room, prompts = Template(tokenizer), limit - self.trial.max_tokens, self.prompts
        if (
            prompts is self.data.held_out
            and sum(len(template.encode(p.messages)) <= room for p in prompts) < 2
        ):
            note("The held-out rows are too long for --context, so the built-in prompts are used.")
            prompts = built_in_prompts()
        prompts = fitting(prompts, template, room)
        if target and target != teacher.path:
            _require_same_ids(teacher.name, vocabulary, name)
        cut = self.start if self.candidate.method == "prune" else None
        if cut and not same_language(vocabulary.tokens, vocabulary_of(cut.path).tokens):
            raise DistillError(
                f"{cut.name} has another vocabulary than {name}, so it can't be cut. "
                "Drop --size, or give it that vocabulary first with: distill export --match"
            )
        for rival in self.rivals:
            require_compatible(name, vocabulary, rival)
        rivals = [*self._sibling(vocabulary), *self.rivals, LOOKUP]
        return replace(self, prompts=prompts, rivals=list(dict.fromkeys(rivals)))

    def fetch_weights(self) -> None:
        for weights in filter(None, (self.brief.teacher, self.start)):
            locate(weights.name)
            weights.verify()
        for rival in self.rivals:
            if rival not in FILELESS:
                locate(rival)

    def _sibling(self, vocabulary: Vocabulary) -> list[str]:
        if not (sibling := self.brief.sibling):
            return []
        try:
            if not (problems := mismatches(vocabulary, vocabulary_of(sibling.path))):
                locate(sibling.name)
                return [sibling.name]
        except DistillError as error:
            problems = [str(error)]
        note(f"The off-the-shelf {sibling.name} is left out: {problems[0]}")
        return []


def decide(brief: Brief, stored: dict[str, Any] | None) -> tuple[Brief, Candidate, Plan]:
    """Whatever the brief leaves open, a `stored` run has already settled."""
    was = stored["settings"] if stored else {}
    if not brief.quant and was.get("quant", AUTO) != AUTO:
        brief = replace(brief, quant=was["quant"])
    found, notes = candidates(brief)
    if brief.teacher_url and was.get("method") in HEAD_SHAPES:
        raise DistillError(
            f"{brief.folder} makes a head, and a server gives no hidden states. "
            "Drop --teacher-url, or choose another --out."
        )
    if stored:
        found = [c for c in found if _identity(c).items() <= was.items()][:1] or found[:1]
        same_size = (was["budget"], was["tokens"]) == (brief.seconds, brief.tokens)
        if stored["plan"] and same_size and _covers(stored["plan"], brief.until):
            return brief, found[0], stored["plan"]
    candidate, plan = make_plan(brief, found, notes)
    if not plan["fits"]:
        raise DoesNotFit(plan)
    return brief, candidate, plan


def _covers(plan: Plan, stage: str) -> bool:
    """A plan without stages is of a whole run."""
    return "stages" not in plan or any(row["stage"] == stage for row in plan["stages"])


def _identity(candidate: Candidate) -> dict[str, Any]:
    return {"method": candidate.method, "size": candidate.shape.parameters}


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
