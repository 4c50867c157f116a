"""The options of `plan` and `run` are checked here, and their models opened."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from distill.data.languages import language_named
from distill.data.prompts import Prompt, built_in_prompts
from distill.data.split import Data, hold_out
from distill.engine.ready import published_heads, sibling_for
from distill.export.cached import cached_path
from distill.formats.config import train_settings
from distill.formats.gguf_file import gguf_bytes
from distill.formats.quant import quant_named
from distill.formats.run import STAGES, TrainSettings
from distill.formats.rundir import is_run, run_student, run_text
from distill.generate.server import Server
from distill.llamacpp import Model, Placement
from distill.llamacpp.devices.fitting import Needs
from distill.methods import METHODS, open_head
from distill.methods.align.donor.finding import donors_for
from distill.methods.head import HeadMethod
from distill.methods.method import DraftRequest
from distill.methods.tune import Tune
from distill.models.locating import locate, short_name
from distill.models.weights import Weights, open_gguf, open_model, open_teacher
from distill.options import RunOptions, listed
from distill.util.errors import DistillError
from distill.util.machine import free_memory
from distill.util.units import parse_count, parse_duration

AUTO = "auto"
_TEACHER = "teacher"
_LONG = 3 * 3600, 2_000_000  # seconds, or tokens
_TEXT_WEIGHT = 0.75
_EXAMPLES = 16
_MOST_MEMORY = 0.8  # A target that takes a larger share is not loaded for an audition.


@dataclass(frozen=True)
class RunConfig(DraftRequest):
    seconds: float | None
    tokens: int | None
    placement: Placement
    folder: Path
    until: str
    prompts: list[Prompt] | None  # The user gave these to measure on.
    thinking: bool | None
    published: tuple[str, ...]  # These heads fit the target as they are.
    language: str | None
    examples: list[Prompt]  # These are a few of the user's own.
    done: tuple[str, ...]  # Its folder has these stages already.
    teacher_model: str | None  # This is the teacher's name on its server.
    reused_tokens: int  # Earlier runs have so many.
    text_weight: float  # A corpus gives this share of the text.
    train: TrainSettings
    is_open_ended: bool  # It was given neither a budget nor tokens.
    writer: Weights | None  # This smaller model could write the text,
    writer_choice: str  # and the plan decides whether it does if this is `AUTO`.

    @property
    def server(self) -> Server | None:
        url = self.teacher_url
        return Server(url, self.teacher.name, self.teacher_model) if url else None

    @cached_property
    def measured_prompts(self) -> int:
        return len(self.prompts or built_in_prompts())

    @property
    def stages(self) -> tuple[str, ...]:
        return STAGES[: STAGES.index(self.until) + 1]

    @property
    def converts(self) -> bool:
        return self.loads_target and not self.target

    @property
    def runnable(self) -> Path | None:
        """Gives a GGUF of the target that is here before the run starts, if there is one."""
        if self.target or self.teacher.missing_bytes:
            return self.target
        converted = cached_path(self.teacher.name, self.teacher.path)
        return converted if converted.exists() else None

    @property
    def loadable(self) -> Path | None:
        """Gives that GGUF if it can be run while the plan is made."""
        if not (self.loads_target and (file := self.runnable)):
            return None
        fits = self.placement.gpu_layers or gguf_bytes(file) < _MOST_MEMORY * free_memory()
        return file if fits else None

    @property
    def has_own_text(self) -> bool:
        return bool(self.examples or self.language)

    @property
    def measures_more(self) -> bool:
        """Donors' guesses are slow to judge, and general text is measured beside the user's."""
        return bool(self.donors) or self.has_own_text

    @property
    def audition(self) -> list[str]:
        """Names the drafts that exist already, and are tried on the target's text."""
        starts = [*(head for _, head in self.heads), *filter(None, [self.student])]
        starts = [] if self.size else starts
        names = [*self.published, *(own.name for own in (*self.donors, *starts))]
        # A sibling's agreement on general text is easy to foresee.
        names += [self.sibling.name] if self.sibling and (names or self.has_own_text) else []
        return list(dict.fromkeys(names))

    @cached_property
    def target_needs(self) -> Needs | None:
        """It is kept, since the search for a schedule asks at every step."""
        if not self.target:
            return None
        return Needs(open_gguf(self.target), 0, self.placement.wanted.ggml_cache_type)


def run_config(
    options: RunOptions, placement: Placement, data: Data, prompts: list[Prompt] | None
) -> RunConfig:
    """Of a transformers model, it fetches no weights but a head's."""
    teacher, student, target = options.teacher, options.student, options.target
    method, size, budget, tokens = options.method, options.size, options.budget, options.tokens
    if options.until not in STAGES:
        raise DistillError(f"--until {options.until} is unknown. Use one of: {', '.join(STAGES)}.")
    if method not in (AUTO, *METHODS):
        raise DistillError(f"--method {method} is unknown. Use {', '.join((AUTO, *METHODS))}.")
    fixed_quant = None if options.quant.lower() == AUTO else quant_named(options.quant)
    if None not in (budget, tokens):
        raise DistillError("--budget and --tokens both size the run. Give only one.")
    if options.teacher_model and not options.teacher_url:
        raise DistillError("--teacher-model names a model on a server. Give --teacher-url too.")
    if options.text_weight is not None and not (options.text and 0 < options.text_weight <= 1):
        raise DistillError("--text-weight is the share of --text. Give both, and above 0 up to 1.")
    runs = [Path(source).expanduser() for source in listed(options.data) if is_run(source)]
    weights = open_teacher(teacher)
    file = _target_file(target) if target else weights.path if weights.gguf else None
    head = open_head(student, file or weights.path) if student else None
    if head and (method == AUTO or isinstance(METHODS[method], type(head[0]))):
        method = Tune.name
    elif head and method != Tune.name:
        raise DistillError(
            f"{student} is {head[0].title}, which --method {method} can't take. Drop --method."
        )
    if named := METHODS.get(method):  # noqa: SIM102
        if conflict := named.conflict(student=bool(student), size=bool(size), quant=fixed_quant):
            raise DistillError(conflict)
    # With a server to write the text, only measuring needs the target, and a head its states.
    is_head = isinstance(named, HeadMethod | Tune) and options.until != STAGES[0]
    start = open_model(run_student(student)) if student and not head else None
    if weights.opaque:
        Model(weights.path, vocab_only=True, name=weights.name).require_causal()
    if start and start.shape.parameters >= weights.shape.parameters:
        raise DistillError(f"{student} is not smaller than {teacher}. Give a smaller --student.")
    language = None if options.language is None else language_named(options.language)
    examples = hold_out(data.examples, _EXAMPLES)
    sibling = sibling_for(weights)
    needs_donor = method == AUTO and not (sibling or student or size)
    seconds = None if tokens is not None else parse_duration("30m" if budget is None else budget)
    count = None if tokens is None else parse_count(tokens)
    is_long = (seconds or 0) >= _LONG[0] or (count or 0) >= _LONG[1]
    config = RunConfig(
        teacher=weights,
        teacher_url=options.teacher_url,
        loads_target=not options.teacher_url or options.until == "eval" or is_head,
        target=file,
        student=start,
        sibling=sibling,
        donors=donors_for(weights, own_text=bool(language or examples)) if needs_donor else (),
        heads=(head,) if head else (),
        method=method,
        size=size,
        quant=fixed_quant,
        has_much_to_teach=is_long or bool(options.data or options.text or language),
        seconds=seconds,
        tokens=count,
        placement=placement,
        folder=run_folder(options),
        until=options.until,
        prompts=prompts,
        thinking=options.thinking,
        published=(),
        language=language,
        examples=examples,
        done=(),
        teacher_model=options.teacher_model,
        reused_tokens=sum(run_text(folder).written for folder in runs),
        text_weight=(options.text_weight or _TEXT_WEIGHT) if options.text else 0,
        train=train_settings(options.train or {}),
        is_open_ended=budget is None and tokens is None,
        writer=_writer(options, sibling),
        writer_choice=options.writer,
    )
    return with_published_heads(config, options)


def run_folder(options: RunOptions) -> Path:
    name = short_name(options.teacher).removesuffix(".gguf").replace(":", "-")
    return Path(options.out or Path("runs", name))


def with_published_heads(config: RunConfig, options: RunOptions) -> RunConfig:
    """They are found once a GGUF of the target is here. With no other start, each may be tuned."""
    if not (file := config.runnable):
        return config
    origin = config.target or config.teacher.path
    published = published_heads(options.target or options.teacher, file, origin)
    heads = [*config.heads]
    for name in () if options.student or options.size else published:
        with suppress(DistillError):  # It is still a rival.
            heads += filter(None, [open_head(name, file)])
    return replace(config, published=tuple(published), heads=tuple(heads))


def _writer(options: RunOptions, sibling: Weights | None) -> Weights | None:
    if options.writer == AUTO:
        return None if options.teacher_url else sibling
    if options.writer != _TEACHER and options.teacher_url:
        raise DistillError("--writer and --teacher-url both say who writes. Give only one.")
    return None if options.writer == _TEACHER else open_model(run_student(options.writer))


def _target_file(target: str | Path) -> Path:
    if not (path := locate(target, weights=False)).is_file():
        raise DistillError(f"--target {target} is not a file. Give the GGUF that you will run.")
    open_gguf(path)
    return path
