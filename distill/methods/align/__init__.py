"""Aligning trains a small pretrained model toward the teacher, and keeps its shape."""

from distill.export.convert import TRANSPLANTED
from distill.export.student import in_vocabulary
from distill.export.tokenizer import vocabulary_of
from distill.families.shape import Shape
from distill.formats.quant import Quant
from distill.formats.run import Initialised
from distill.llamacpp.vocabulary.matching import same_language
from distill.methods.method import (
    Candidate,
    DraftRequest,
    Materials,
    Method,
    Untrained,
    donor_agreement,
    sibling_agreement,
)
from distill.models.weights import Weights
from distill.train.recipe import Recipe
from distill.util.errors import DistillError

_NEVER_HEALED = 0.04  # A healed donor stays about this far behind a sibling.


class Align(Method):
    name = "align"
    title = "an aligned model"
    recipe = Recipe(2e-3, needs_clear_gain=True)
    generate_until = 0.4
    passes = 2
    loss_at_4_bits = 0.015

    def conflict(self, *, student: bool, size: bool, quant: Quant | None) -> str | None:
        if not student:
            return "--method align needs a model to align. Add --student MODEL."
        return "--method align keeps the student's size. Drop --size." if size else None

    def candidates(self, request: DraftRequest) -> list[Candidate]:
        if request.size:
            return []
        if not (source := request.student or request.sibling):
            return [Candidate(Donor(), donor.shape, donor) for donor in request.donors]
        if request.student and _is_foreign(source, request):
            return [Candidate(Heal(), source.shape, source)]
        # The upper half of the layers aligns as well as all of them, in two thirds of the time.
        return [Candidate(self, source.shape, source, frozen_layers=source.shape.layers // 2)]

    def forecast(self, candidate: Candidate, teacher: Shape, text: float) -> float:
        """A short run adds nothing to a sibling's agreement."""
        return candidate.agreement or sibling_agreement(teacher, candidate.shape)

    def initialise(self, candidate: Candidate, materials: Materials) -> Untrained:
        source = candidate.source
        return Untrained(*in_vocabulary(materials.target, source, source.shape, source.read))


class Heal(Align):
    """A model whose vocabulary was transplanted starts further off, and trains every layer."""

    recipe = Recipe(2e-3, far_rate=8e-3)
    generate_until = 0.45

    def forecast(self, candidate: Candidate, teacher: Shape, text: float) -> float:
        return min(0.48 + 0.02 * text, 0.7)


class Donor(Heal):
    """A donor trains in its own tokens, where it starts well ahead of its transplant."""

    def initialise(self, candidate: Candidate, materials: Materials) -> Untrained:
        source = candidate.source
        return Untrained(source.shape, source.read, result=Initialised(own_vocabulary=True))

    def forecast(self, candidate: Candidate, teacher: Shape, text: float) -> float:
        """Training closes most of the gap between a donor and a sibling of its size."""
        own = candidate.agreement or donor_agreement(teacher, candidate.shape)
        gap = max(sibling_agreement(teacher, candidate.shape) - _NEVER_HEALED - own, 0)
        return own + gap * min(1 + 0.1 * text, 1)


def _is_foreign(student: Weights, request: DraftRequest) -> bool:
    """Says whether it has another vocabulary, or had one until it was transplanted."""
    if student.gguf and student.gguf.get(TRANSPLANTED):
        return True
    try:
        paths = request.target or request.teacher.path, student.path
        return not same_language(*(vocabulary_of(path).tokens for path in paths))
    except DistillError:  # A plan needs no tokenizer.
        return False
