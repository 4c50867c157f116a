"""What the user asked for, checked."""

from dataclasses import dataclass
from pathlib import Path

from distill.data.prompts import Prompt, built_in_prompts
from distill.export.convert import TRANSPLANTED, check_quant
from distill.formats.rundir import STAGES
from distill.generate.plan import HEAD_SHAPES
from distill.llamacpp import Model, gpu_layers_for
from distill.llamacpp.vocab import same_language
from distill.methods.files import short_name, vocabulary_of
from distill.models.hub import sibling_of
from distill.models.locating import locate
from distill.models.weights import Weights, open_gguf, open_model, open_teacher
from distill.util.errors import DistillError
from distill.util.machine import Placement
from distill.util.progress import note
from distill.util.units import parse_count, parse_duration

AUTO = "auto"

_METHODS = (AUTO, "prune", "align", *HEAD_SHAPES)


@dataclass(frozen=True)
class Brief:
    teacher: Weights
    teacher_url: str | None  # a server that writes its text
    target: Path | None  # where the user gave one, or the teacher is a GGUF
    student: Weights | None
    sibling: Weights | None  # the off-the-shelf draft
    method: str
    size: str | int | None
    quant: str | None  # None leaves it to be measured
    seconds: float | None
    tokens: int | None
    placement: Placement
    folder: Path
    until: str
    measured_prompts: int

    @property
    def loads_target(self) -> bool:
        """With a server to write the text, only measuring needs it."""
        return not self.teacher_url or self.until == "eval"

    @property
    def student_is_foreign(self) -> bool:
        """Whether it has another vocabulary, or had one until it was transplanted."""
        if not self.student:
            return False
        if self.student.gguf and self.student.gguf.get(TRANSPLANTED):
            return True
        try:
            paths = self.target or self.teacher.path, self.student.path
            return not same_language(*(vocabulary_of(path).tokens for path in paths))
        except DistillError:  # a plan needs no tokenizer
            return False

    @property
    def converts(self) -> bool:
        return self.loads_target and not self.target


def brief_for(
    teacher: str | Path,
    size: str | int | None,
    out: str | Path | None,
    budget: str | float | None,
    tokens: str | int | None,
    method: str,
    student: str | Path | None,
    target: str | Path | None,
    quant: str,
    placement: Placement,
    teacher_url: str | None = None,
    until: str = "eval",
    prompts: list[Prompt] | None = None,
) -> Brief:
    """Fetches no weights."""
    for wrong, message in (
        (until not in STAGES, f"--until {until} is unknown. Use one of: {', '.join(STAGES)}."),
        (method not in _METHODS, f"--method {method} is unknown. Use {', '.join(_METHODS)}."),
        (
            method == "align" and not student,
            "--method align needs a model to align. Add --student MODEL.",
        ),
        (method == "align" and size, "--method align keeps the student's size. Drop --size."),
        (
            method == "prune" and student and not size,
            "--method prune cuts the --student. Add --size, or use --method align.",
        ),
        (
            method in HEAD_SHAPES and (student or size),
            "a head takes its shape from the teacher. Drop --student and --size.",
        ),
        (
            method == "medusa" and "_K" in quant.upper(),
            "Medusa heads have no K-quants. Use --quant Q8_0 or Q4_0.",
        ),
        (None not in (budget, tokens), "--budget and --tokens both size the run. Give only one."),
    ):
        if wrong:
            raise DistillError(message)
    for layers in (placement.gpu_layers, placement.draft_gpu_layers):
        gpu_layers_for(placement.device, layers)
    weights, start = open_teacher(teacher), open_model(student) if student else None
    if weights.closed:
        Model(weights.path, vocab_only=True, name=weights.name).require_rollback()
    if start and start.shape.parameters >= weights.shape.parameters:
        raise DistillError(f"{student} is not smaller than {teacher}. Give a smaller --student.")
    return Brief(
        teacher=weights,
        teacher_url=teacher_url,
        target=_target_file(target) if target else weights.path if weights.gguf else None,
        student=start,
        sibling=_sibling(weights),
        method=method,
        size=size,
        quant=None if quant.lower() == AUTO else check_quant(quant),
        seconds=None if tokens is not None else parse_duration("30m" if budget is None else budget),
        tokens=None if tokens is None else parse_count(tokens),
        placement=placement,
        folder=Path(
            out or Path("runs", short_name(teacher).removesuffix(".gguf").replace(":", "-"))
        ),
        until=until,
        measured_prompts=len(prompts or built_in_prompts()),
    )


def _target_file(target: str | Path) -> Path:
    if not (path := locate(target, weights=False)).is_file():
        raise DistillError(f"--target {target} is not a file. Give the GGUF that you will run.")
    open_gguf(path)
    return path


def _sibling(teacher: Weights) -> Weights | None:
    name = sibling_of(teacher.name) or (
        teacher.gguf and sibling_of(teacher.gguf.get("general.name", ""))
    )
    if not name:
        return None
    try:
        sibling = open_model(name)
        if sibling.shape.parameters >= teacher.shape.parameters:
            return None
        only_config = teacher.path.is_dir() and not (teacher.path / "tokenizer.json").exists()
        if only_config or same_language(
            *(vocabulary_of(w.name).tokens for w in (teacher, sibling))
        ):
            return sibling
        reason = "it has another vocabulary"
    except DistillError as error:
        reason = str(error)
    note(f"The off-the-shelf {name} is left out: {reason}")
    return None
