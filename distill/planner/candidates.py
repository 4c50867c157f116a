"""Each draft that would answer a brief."""

from contextlib import suppress
from dataclasses import dataclass

from distill.families.family import Family
from distill.families.shape import Shape
from distill.generate.plan import head_shape, medusa_shape, student_shape
from distill.llamacpp import SHOW_STATES
from distill.methods.eagle3.layout import EAGLE3, HeadShape
from distill.methods.medusa.layout import MEDUSA
from distill.models.weights import Weights, outline
from distill.planner.brief import AUTO, Brief
from distill.util.errors import DistillError

_USUAL_SIZE = "25%"
_TEACHER_SIZES, _SIBLING_SIZES = (_USUAL_SIZE, "10%"), ("60%",)
_ONLY_OURS = "Stock llama.cpp can't load Medusa heads: they run only in our decoder."


@dataclass(frozen=True)
class Candidate:
    method: str
    shape: Shape
    source: Weights  # what it is cut from, or starts as
    heals: bool = False  # it is aligned after a transplant of its vocabulary

    @property
    def family(self) -> Family:
        return {"eagle3": EAGLE3, "medusa": MEDUSA}.get(self.method, self.source.family)

    @property
    def trained_parameters(self) -> int:
        frozen = self.shape.layers // 2 if self.method == "align" and not self.heals else 0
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

    if teacher.closed and not brief.student:
        if not small or brief.size or brief.method != AUTO:
            raise DistillError(teacher.closed)
        return [Candidate("align", small.shape, small)], ["The teacher can't be cut or read."]
    if brief.size or brief.method == "prune":
        return [pruned(brief.student or teacher, brief.size or _USUAL_SIZE)], []
    if brief.student:
        return [
            Candidate("align", brief.student.shape, brief.student, brief.student_is_foreign)
        ], []
    if brief.method == "medusa":
        if obstacle := _against_any_head(brief):
            raise DistillError(f"{obstacle}, which rules out Medusa heads. Use another --method.")
        return [Candidate("medusa", medusa_shape(teacher.shape), teacher)], [_ONLY_OURS]
    found = []
    if obstacle := _against_any_head(brief) or _against_eagle(brief):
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


def _against_eagle(brief: Brief) -> str | None:
    if (name := brief.teacher.family.name) not in SHOW_STATES:
        return f"llama.cpp does not give a {name} model's hidden states"
    return None


def _against_any_head(brief: Brief) -> str | None:
    if brief.teacher_url:
        return "A server does not give its hidden states"
    if brief.target and outline(brief.target) != outline(brief.teacher.path):
        return "The target has another shape than the teacher"
    return None
