"""Aligning trains a small pretrained model toward the teacher, and keeps its shape."""

from distill.export.student import in_vocabulary
from distill.families.shape import Shape
from distill.formats.quant import Quant
from distill.methods.align.donor import Donor, is_donor
from distill.methods.method import (
    Candidate,
    DraftRequest,
    Materials,
    Method,
    Untrained,
    sibling_agreement,
)
from distill.train.recipe import Recipe


class Align(Method):
    name = "align"
    title = "an aligned model"
    recipe = Recipe(2e-3, needs_clear_gain=True)
    generate_until = 0.4
    passes = 2
    loss_at_4_bits = 0.015
    improves = True

    def conflict(self, *, student: bool, size: bool, quant: Quant | None) -> str | None:
        if not student:
            return "--method align needs a model to align. Add --student MODEL."
        return "--method align keeps the student's size. Drop --size." if size else None

    def candidates(self, request: DraftRequest) -> list[Candidate]:
        if request.size:
            return []
        source = request.student or request.sibling
        if not source or (request.student and is_donor(source, request)):
            return Donor().candidates(request)
        # A short run on general text leaves a sibling as it was, so the time goes to a head.
        if not (request.student or request.has_much_to_teach) and request.loads_target:
            return []
        # The upper half of the layers aligns as well as all of them, in two thirds of the time.
        return [Candidate(self, source.shape, source, frozen_layers=source.shape.layers // 2)]

    def off_the_shelf(self, request: DraftRequest) -> list[Candidate]:
        found = Donor().off_the_shelf(request)
        if sibling := request.sibling:
            agreement = sibling_agreement(request.teacher.shape, sibling.shape)
            found.append(Candidate(self, sibling.shape, sibling, agreement=agreement))
        return found

    def forecast(self, candidate: Candidate, teacher: Shape, text: float) -> float:
        """A short run adds nothing to a sibling's agreement."""
        return candidate.agreement or sibling_agreement(teacher, candidate.shape)

    def initialise(self, candidate: Candidate, materials: Materials) -> Untrained:
        source = candidate.source
        return Untrained(*in_vocabulary(materials.target, source, source.shape, source.read))
