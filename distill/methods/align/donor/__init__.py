"""A donor is a small model of another vocabulary. The `align` method trains every layer of it."""

from dataclasses import dataclass

from distill.export.convert import TRANSPLANTED
from distill.export.student import in_vocabulary
from distill.export.tokenizer import vocabulary_of
from distill.families.shape import Shape
from distill.formats.run import Initialised
from distill.llamacpp.vocabulary.matching import same_language
from distill.methods.method import (
    Candidate,
    DraftRequest,
    Materials,
    Method,
    Untrained,
    sibling_agreement,
)
from distill.models.weights import Weights
from distill.train.recipe import Recipe
from distill.util.errors import DistillError

# A donor's agreement is about this far behind that of a sibling of its size.
_GAP_UNTRAINED = 0.07
_GAP_TRAINED = 0.04
_MOST_GAIN = 0.1  # A short run can't teach it a language that it lacks.


@dataclass(frozen=True)
class Donor(Method):
    """A donor starts further ahead in its own tokens. Stock llama.cpp runs only its transplant."""

    transplanted: bool = False  # It is trained in the target's tokens.

    name = "align"
    title = "an aligned model"
    recipe = Recipe(2e-3, far_rate=8e-3)
    generate_until = 0.45
    passes = 2
    loss_at_4_bits = 0.015
    improves = True

    def candidates(self, request: DraftRequest) -> list[Candidate]:
        """A donor that the user names is transplanted first. A listed one keeps its own tokens."""
        if student := request.student:
            return [Candidate(Donor(transplanted=True), student.shape, student)]
        return [Candidate(self, donor.shape, donor) for donor in request.donors]

    def off_the_shelf(self, request: DraftRequest) -> list[Candidate]:
        teacher = request.teacher.shape
        return [
            Candidate(self, donor.shape, donor, agreement=_untrained(teacher, donor.shape))
            for donor in request.donors
        ]

    def forecast(self, candidate: Candidate, teacher: Shape, text: float) -> float:
        if self.transplanted:
            return min(0.48 + 0.02 * text, 0.7)
        own = candidate.agreement or _untrained(teacher, candidate.shape)
        gap = max(sibling_agreement(teacher, candidate.shape) - _GAP_TRAINED - own, 0)
        return own + min(gap, _MOST_GAIN) * min(1 + 0.1 * text, 1)

    def initialise(self, candidate: Candidate, materials: Materials) -> Untrained:
        source = candidate.source
        if self.transplanted:
            return Untrained(*in_vocabulary(materials.target, source, source.shape, source.read))
        return Untrained(source.shape, source.read, result=Initialised(own_vocabulary=True))


def is_donor(student: Weights, request: DraftRequest) -> bool:
    """Says whether it has another vocabulary, or had one until it was transplanted."""
    if student.gguf and student.gguf.get(TRANSPLANTED):
        return True
    try:
        paths = request.target or request.teacher.path, student.path
        return not same_language(*(vocabulary_of(path).tokens for path in paths))
    except DistillError:  # A plan needs no tokenizer.
        return False


def _untrained(teacher: Shape, donor: Shape) -> float:
    return sibling_agreement(teacher, donor) - _GAP_UNTRAINED
