"""A job holds a run's inputs, which are fetched and checked before any long work starts."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from distill.data.prompts import Encoder, Prompt, built_in_prompts, fitting
from distill.data.split import Data
from distill.engine.compatibility import require_compatible
from distill.engine.drafts import LOOKUP, is_fileless
from distill.eval.measure import EvalConfig
from distill.export.tokenizer import tokenizer_of, vocabulary_of
from distill.formats.cache import Cache
from distill.formats.plan import Plan
from distill.formats.quant import quant_named
from distill.formats.run import FORMAT, Fingerprints, RunState, Settings, Stages
from distill.formats.states import StateFile
from distill.generate import capacity
from distill.llamacpp import Model
from distill.llamacpp.vocabulary.matching import Vocabulary, is_foreign, mismatches
from distill.methods import METHODS, open_head
from distill.methods.method import Candidate
from distill.methods.tune import Tune
from distill.models.fingerprint import model_fingerprint
from distill.models.locating import locate
from distill.models.weights import Weights
from distill.pipeline.sources import Sources
from distill.planner.candidates import candidates
from distill.planner.config import AUTO, RunConfig
from distill.planner.plan import make_plan
from distill.templates.template import Template
from distill.util.errors import DistillError, DoesNotFit, WrongTarget
from distill.util.files import digest
from distill.util.progress import note


@dataclass(frozen=True)
class Job:
    config: RunConfig
    candidate: Candidate
    plan: Plan
    sources: Sources
    data: Data
    prompts: list[Prompt]  # to measure on
    rivals: list[str]
    eval_config: EvalConfig
    accumulate: int | None
    trackers: tuple[str, ...] = ()
    start: tuple[str, ...] = ()  # the draft that the run starts from, if that drafts as it comes
    shares: bool = False  # The user lets a private draft go into `share/`.
    rescores_recordings: bool = False  # Another file than the target wrote some.
    cache_key: str = ""  # It is known once the run's folder is open.

    @property
    def student(self) -> Weights | None:
        """Gives the smaller model that the draft is made from, if there is one."""
        return None if self.candidate.source is self.config.teacher else self.candidate.source

    @cached_property
    def donor(self) -> Weights | None:
        """Gives that model if it has another vocabulary than the target."""
        if not (student := self.student) or self.candidate.features:
            return None
        vocabularies = self.tokenizer().vocabulary, vocabulary_of(student.path)
        return student if is_foreign(*vocabularies) else None

    @property
    def target(self) -> Path:
        return self.config.target or self.config.folder / "target.gguf"

    @property
    def tokenizer_source(self) -> Path:
        """Unlike the `target`, this is there even if the teacher is never converted."""
        return self.config.target or self.config.teacher.path

    @property
    def is_report_private(self) -> bool:
        return self.sources.are_private or bool(self.sources.prompts)

    @property
    def brief_answer(self) -> int | None:
        if not self.candidate.method.brief_answers:
            return None
        return capacity.brief_answer(self.config.tokens or self.plan.teacher_tokens)

    @property
    def models(self) -> dict[str, Path | None]:
        student = self.student.path if self.student else None
        return {
            "teacher": self.config.teacher.path,
            "target": self.config.target,
            "student": student,
        }

    @cached_property
    def fingerprints(self) -> Fingerprints:
        """The weights must have been fetched."""
        models = {name: path and model_fingerprint(path) for name, path in self.models.items()}
        texts = {"data": self.data.fingerprint, "text": self.sources.corpus_fingerprint()}
        return Fingerprints.model_validate(models | texts)

    @cached_property
    def vocabulary(self) -> str:
        return digest(self.tokenizer().vocabulary.tokens)

    def tokenizer(self) -> Model:
        if self.target.exists():
            return Model(self.target, vocab_only=True)
        return tokenizer_of(self.tokenizer_source)

    def own_tokens(self, state: RunState) -> tuple[Path, Path] | None:
        """Gives the target's tokenizer and the student's, if the student keeps its own."""
        if state.stages.prune and state.stages.prune.own_vocabulary:
            target = self.target if self.target.exists() else self.tokenizer_source
            return target, self.candidate.source.path
        return None

    def cache(self) -> Cache:
        folder = self.config.folder / "cache"
        states = None
        if features := self.candidate.features:
            models = self.fingerprints.teacher, self.fingerprints.target
            key = digest(*models, self.candidate.captured_layers)
            states = StateFile(folder, key, features, self.plan.cache_limit_bytes)
        return Cache(folder, self.cache_key, states, self.vocabulary)

    def new_state(self) -> RunState:
        settings = Settings(
            method=self.candidate.method.name,
            size=self.candidate.stored_size or self.candidate.shape.parameters,
            budget=self.config.seconds,
            tokens=self.config.tokens,
            quant=self.config.quant.name if self.config.quant else AUTO,
            seed=self.eval_config.seed,
            accumulate=self.accumulate,
            thinking=self.eval_config.thinking,
            text_weight=self.config.text_weight or None,
            train=self.config.train,
        )
        if self.config.language:  # Left unset, it stays out of the cache's key.
            settings.language = self.config.language
        return RunState(
            format=FORMAT,
            settings=settings,
            fingerprints=self.fingerprints,
            sources=self.sources.fingerprint(),
            cache_key=digest(self.fingerprints.to_json(), settings.to_json()),
            seconds=0,
            stages=Stages(),
            plan=self.plan,
            held_out_rows=len(self.data.held_out),
            rounds=[],
            own_inputs={},
        )

    def with_vocabularies_checked(self) -> "Job":
        """Checks them, and adds the known off-the-shelf draft to the rivals if it fits."""
        teacher = self.config.teacher
        target = self.config.target
        name = target or teacher.name
        tokenizer = tokenizer_of(name, exact=True)
        vocabulary = tokenizer.vocabulary
        limit = min(self.eval_config.context, teacher.shape.context)
        template = Template(tokenizer, self.eval_config.thinking)
        room = limit - self.eval_config.max_tokens
        prompts = self.prompts
        encode = Encoder(template, room)
        if prompts is self.data.held_out and len(list(filter(encode, prompts))) < 2:
            cause = "refused by the chat template" if encode.refusal else "too long for --context"
            note(f"The held-out rows are {cause}, so the built-in prompts are used.")
            prompts = built_in_prompts()
        prompts = fitting(prompts, template, room)
        if target and target != teacher.path:
            _require_same_ids(teacher.name, vocabulary, name)
        if self.student:
            self.candidate.method.check_student(self.student, vocabulary, name)
        for rival in self.rivals:
            require_compatible(name, vocabulary, rival)
        donors = {donor.name for donor in self.config.donors}
        best_donor = [row.source for row in self.plan.ready if row.source in donors][:1]
        if self.student in self.config.donors:
            best_donor = [self.candidate.source.name]
        published = [head for head in self.config.published if head in self.plan.auditioned]
        ready = [*published, *self._sibling(vocabulary), *best_donor]
        rivals = list(dict.fromkeys([*ready, *self.rivals, LOOKUP]))
        return replace(self, prompts=prompts, rivals=rivals, start=self._start(name, vocabulary))

    def fetch_weights(self) -> bool:
        """Says whether they show a shape other than their config's, which needs a new plan."""
        models = filter(None, (self.config.teacher, self.student))
        reshaped = [weights.fetch() for weights in models]
        for rival in self.rivals:
            if not is_fileless(rival):
                locate(rival)
        return any(reshaped)

    def _start(self, target: str | Path, vocabulary: Vocabulary) -> tuple[str, ...]:
        if not self.candidate.method.improves:
            return ()
        try:
            require_compatible(target, vocabulary, self.candidate.source.name)
        except WrongTarget:
            raise
        except DistillError:  # Its vocabulary is a near miss, which the run mends.
            return ()
        return (self.candidate.source.name,)

    def _sibling(self, vocabulary: Vocabulary) -> list[str]:
        if not (sibling := self.config.sibling):
            return []
        try:
            if not (problems := mismatches(vocabulary, vocabulary_of(sibling.path))):
                locate(sibling.name)
                return [sibling.name]
        except DistillError as error:
            problems = [str(error)]
        note(f"The off-the-shelf {sibling.name} is left out: {problems[0]}")
        return []


def decide(config: RunConfig, stored: RunState | None) -> tuple[RunConfig, Candidate, Plan]:
    """Chooses what to make. A `stored` run has already settled whatever the options leave open."""
    if stored and not config.quant and stored.settings.quant != AUTO:
        config = replace(config, quant=quant_named(stored.settings.quant))
    if stored and config.is_open_ended:
        was = stored.settings
        config = replace(config, seconds=was.budget, tokens=was.tokens, is_open_ended=False)
    if stored and stored.plan and stored.settings.method == Tune.name and config.method == AUTO:
        # The hub may give other heads by now.
        head = open_head(stored.plan.source, config.target or config.teacher.path)
        config = replace(config, heads=(head,) if head else ())
    if stored:
        config = replace(config, train=config.train.over(stored.settings.train))
        is_same = (stored.settings.budget, stored.settings.tokens) == (
            config.seconds,
            config.tokens,
        )
        config = replace(config, done=tuple(stored.stages.done) if is_same else ())
        config = _as_stored(replace(config, has_much_to_teach=True), stored.settings)
    found, notes = candidates(config)
    earlier = None  # plan, for a run of the same length
    if stored:
        was = stored.settings
        found = (_matching(found, was) or found)[:1]
        if (was.budget, was.tokens) == (config.seconds, config.tokens):
            earlier = stored.plan
        if earlier and _covers(earlier, config.until):
            return config, found[0], earlier
    candidate, plan = make_plan(config, found, notes)
    if earlier:  # It ends in the draft that it would have made without stopping.
        plan.rounded = earlier.rounded
        plan.rounding_share = earlier.rounding_share
    if not plan.fits:
        raise DoesNotFit(plan.to_json())
    if plan.writer and (problems := _writers_problems(config)):
        if config.writer_choice != AUTO:
            raise DistillError(f"{plan.writer} can't be the --writer: {problems[0]}. Use another.")
        note(f"{plan.writer} can't write the text: {problems[0]}")
        return decide(replace(config, writer=None), stored)
    return replace(config, seconds=plan.proposed_budget or config.seconds), candidate, plan


def _writers_problems(config: RunConfig) -> list[str]:
    """Its text is the teacher's as it stands, so each of its tokens must mean the same."""
    assert config.writer
    target = tokenizer_of(config.target or config.teacher.name).vocabulary
    writer = vocabulary_of(config.writer.name)
    if len(writer.tokens) > len(target.tokens):
        return ["it has more tokens than the teacher"]
    return mismatches(target, writer)


def _as_stored(config: RunConfig, was: Settings) -> RunConfig:
    """Fills in as much of the stored method and size as it takes to make the same draft."""
    method = METHODS.get(was.method if config.method == AUTO else config.method)
    given = {"student": bool(config.student), "size": bool(config.size)}
    if not method or method.conflict(**given, quant=config.quant):
        return config
    named = replace(config, method=method.name)
    for filled in (config, named, replace(named, size=config.size or was.size)):
        with suppress(DistillError):
            if _matching(candidates(filled)[0], was):
                return filled
    return config


def _matching(found: list[Candidate], was: Settings) -> list[Candidate]:
    """A head's size is no choice, but the release that started its run may have had another."""
    same = (one for one in found if one.method.name == was.method)
    sized = (one for one in same if one.features or one.shape.parameters == was.size)
    return [replace(one, stored_size=was.size) for one in sized]


def _covers(plan: Plan, stage: str) -> bool:
    """A plan that lists no stages is of a whole run."""
    return not plan.stages or any(row.stage == stage for row in plan.stages)


def _require_same_ids(teacher: str, vocabulary: Vocabulary, target: str | Path) -> None:
    """The teacher reads text that the target tokenised."""
    own = vocabulary_of(teacher).tokens
    wanted = vocabulary.tokens
    if len(wanted) > len(own) or sum(
        a == b for a, b in zip(own, wanted, strict=False)
    ) < 0.99 * len(wanted):
        raise DistillError(
            f"{target} has another vocabulary than {teacher}. "
            "Give the GGUF as --teacher too, or give the model that it was made from."
        )
