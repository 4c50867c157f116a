"""The options of `plan` and `run` are checked here, and their models opened."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from distill.data.prompts import Prompt, built_in_prompts, read_prompts
from distill.engine.ready import published_heads, sibling_for
from distill.export.cached import cached_path
from distill.formats.config import train_settings
from distill.formats.quant import quant_named
from distill.formats.run import STAGES, TrainSettings
from distill.formats.rundir import is_run, run_text
from distill.generate.server import Server
from distill.llamacpp import Model, Placement
from distill.llamacpp.devices.fitting import Needs
from distill.methods import METHODS
from distill.methods.align.donor.finding import donors_for
from distill.methods.head import HeadMethod
from distill.methods.method import DraftRequest
from distill.models.locating import locate, short_name
from distill.models.weights import Weights, open_gguf, open_model, open_teacher
from distill.options import RunOptions, listed
from distill.util.errors import DistillError
from distill.util.units import parse_count, parse_duration

AUTO = "auto"
_TEACHER = "teacher"
_LONG = 3 * 3600, 2_000_000  # seconds, or tokens
_TEXT_WEIGHT = 0.75


@dataclass(frozen=True)
class RunConfig(DraftRequest):
    seconds: float | None
    tokens: int | None
    placement: Placement
    folder: Path
    until: str
    prompts: list[Prompt] | None  # The user gave these to measure on.
    thinking: bool | None
    published: tuple[str, ...]  # These heads came with the target.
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

    @cached_property
    def target_needs(self) -> Needs | None:
        """It is kept, since the search for a schedule asks at every step."""
        if not self.target:
            return None
        return Needs(open_gguf(self.target), 0, self.placement.wanted.ggml_cache_type)


def run_config(options: RunOptions, placement: Placement) -> RunConfig:
    """Of a transformers model, it fetches no weights."""
    teacher, student, target = options.teacher, options.student, options.target
    method, size, budget, tokens = options.method, options.size, options.budget, options.tokens
    prompts = read_prompts(options.prompts) if options.prompts else None
    if options.until not in STAGES:
        raise DistillError(f"--until {options.until} is unknown. Use one of: {', '.join(STAGES)}.")
    if method not in (AUTO, *METHODS):
        raise DistillError(f"--method {method} is unknown. Use {', '.join((AUTO, *METHODS))}.")
    fixed_quant = None if options.quant.lower() == AUTO else quant_named(options.quant)
    if named := METHODS.get(method):  # noqa: SIM102
        if conflict := named.conflict(student=bool(student), size=bool(size), quant=fixed_quant):
            raise DistillError(conflict)
    if None not in (budget, tokens):
        raise DistillError("--budget and --tokens both size the run. Give only one.")
    if options.teacher_model and not options.teacher_url:
        raise DistillError("--teacher-model names a model on a server. Give --teacher-url too.")
    if options.text_weight is not None and not (options.text and 0 < options.text_weight <= 1):
        raise DistillError("--text-weight is the share of --text. Give both, and above 0 up to 1.")
    runs = [Path(source).expanduser() for source in listed(options.data) if is_run(source)]
    # With a server to write the text, only measuring needs the target, and a head its states.
    is_head = isinstance(named, HeadMethod) and options.until != STAGES[0]
    weights = open_teacher(teacher)
    start = open_model(student) if student else None
    if weights.opaque:
        Model(weights.path, vocab_only=True, name=weights.name).require_causal()
    if start and start.shape.parameters >= weights.shape.parameters:
        raise DistillError(f"{student} is not smaller than {teacher}. Give a smaller --student.")
    name = short_name(teacher).removesuffix(".gguf").replace(":", "-")
    file = _target_file(target) if target else weights.path if weights.gguf else None
    sibling = sibling_for(weights)
    needs_donor = method == AUTO and not (sibling or student or size)
    seconds = None if tokens is not None else parse_duration("30m" if budget is None else budget)
    count = None if tokens is None else parse_count(tokens)
    is_long = (seconds or 0) >= _LONG[0] or (count or 0) >= _LONG[1]
    return RunConfig(
        teacher=weights,
        teacher_url=options.teacher_url,
        loads_target=not options.teacher_url or options.until == "eval" or is_head,
        target=file,
        student=start,
        sibling=sibling,
        donors=donors_for(weights) if needs_donor else (),
        method=method,
        size=size,
        quant=fixed_quant,
        has_much_to_teach=is_long or bool(options.data or options.text),
        seconds=seconds,
        tokens=count,
        placement=placement,
        folder=Path(options.out or Path("runs", name)),
        until=options.until,
        prompts=prompts,
        thinking=options.thinking,
        published=tuple(published_heads(target or teacher, file)) if file else (),
        teacher_model=options.teacher_model,
        reused_tokens=sum(run_text(folder).written for folder in runs),
        text_weight=(options.text_weight or _TEXT_WEIGHT) if options.text else 0,
        train=train_settings(options.train or {}),
        is_open_ended=budget is None and tokens is None,
        writer=_writer(options, sibling),
        writer_choice=options.writer,
    )


def _writer(options: RunOptions, sibling: Weights | None) -> Weights | None:
    if options.writer == AUTO:
        return None if options.teacher_url else sibling
    if options.writer != _TEACHER and options.teacher_url:
        raise DistillError("--writer and --teacher-url both say who writes. Give only one.")
    return None if options.writer == _TEACHER else open_model(options.writer)


def _target_file(target: str | Path) -> Path:
    if not (path := locate(target, weights=False)).is_file():
        raise DistillError(f"--target {target} is not a file. Give the GGUF that you will run.")
    open_gguf(path)
    return path
