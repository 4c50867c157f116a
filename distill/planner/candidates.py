"""Each draft that would answer a brief."""

from contextlib import suppress
from dataclasses import dataclass

from distill.errors import DistillError
from distill.families.eagle3 import EAGLE3, HeadShape
from distill.families.family import Family
from distill.llamacpp import SHOW_STATES
from distill.plan import head_shape, student_shape
from distill.planner.brief import Brief
from distill.shape import Shape
from distill.weights import Weights, outline

_USUAL_SIZE = "25%"
_TEACHER_SIZES, _SIBLING_SIZES = (_USUAL_SIZE, "10%"), ("60%",)


@dataclass(frozen=True)
class Candidate:
    method: str
    shape: Shape
    source: Weights  # what it is cut from, or starts as

    @property
    def family(self) -> Family:
        return EAGLE3 if self.method == "eagle3" else self.source.family

    @property
    def trained_parameters(self) -> int:
        frozen = self.shape.layers // 2 if self.method == "align" else 0
        return (self.shape.layers - frozen) * self.shape.block_parameters

    @property
    def features(self) -> int:
        """Numbers cached with each token."""
        return self.shape.features if isinstance(self.shape, HeadShape) else 0


def candidates(brief: Brief) -> tuple[list[Candidate], list[str]]:
    """At least one, and a sentence on any method that was ruled out."""
    teacher, small, notes = brief.teacher, brief.sibling, []

    def pruned(source: Weights, size: str | int) -> Candidate:
        k_quant = "_K" in (brief.quant or "")
        shape = student_shape(source.family, source.shape, size, k_quant=k_quant)
        return Candidate("prune", shape, source)

    if brief.size or brief.method == "prune":
        return [pruned(brief.student or teacher, brief.size or _USUAL_SIZE)], []
    if brief.student:
        return [Candidate("align", brief.student.shape, brief.student)], []
    found = []
    if obstacle := _against_a_head(brief):
        notes.append(f"{obstacle}, so an EAGLE-3 head is ruled out.")
    else:
        found.append(Candidate("eagle3", head_shape(teacher.shape), teacher))
        if brief.method == "eagle3":
            return found, []
    cuts = [(teacher, size) for size in _TEACHER_SIZES]
    if small:
        found.append(Candidate("align", small.shape, small))
        cuts += [(small, size) for size in _SIBLING_SIZES]
    for source, size in cuts:
        with suppress(DistillError):  # no shape has that size
            found.append(pruned(source, size))
    return found or [pruned(teacher, _USUAL_SIZE)], notes


def _against_a_head(brief: Brief) -> str | None:
    if brief.teacher_url:
        return "A server does not give its hidden states"
    own = outline(brief.teacher.path)
    if own[0] not in SHOW_STATES:
        return f"llama.cpp does not give a {own[0]} model's hidden states"
    if brief.target and outline(brief.target) != own:
        return "The target has another shape than the teacher"
    return None
