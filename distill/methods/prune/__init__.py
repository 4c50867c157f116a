"""The `prune` method has `distill.pruning` cut a student out of a larger model."""

from contextlib import suppress
from typing import TYPE_CHECKING

from distill.compute.work import Work
from distill.export.student import in_vocabulary
from distill.export.tokenizer import vocabulary_of
from distill.families.shape import Shape
from distill.formats.quant import Quant
from distill.formats.run import Initialised, Trained
from distill.formats.samples import Sample
from distill.llamacpp.vocabulary.matching import Vocabulary, same_language, source_rows
from distill.methods.method import (
    Candidate,
    DraftRequest,
    Materials,
    Method,
    Untrained,
    sibling_agreement,
)
from distill.models.weights import Weights
from distill.pruning.calibration import for_a_draft, renumbered
from distill.pruning.needs import calibration_tokens, pruning_work
from distill.pruning.shapes import has_room_to_copy, is_deep_cut, student_shape
from distill.pruning.texts import own_passages
from distill.train.recipe import Recipe
from distill.util.errors import DistillError

if TYPE_CHECKING:
    from distill.train.learner import Learner

_USUAL_SIZE = "25%"
_HARM_LEFT = 0.92  # by e times as much text, as for Pythia-410M cut to 70M


class Prune(Method):
    name = "prune"
    first_step = "prune"
    title = "a pruned student"
    recipe = Recipe(2e-3, far_rate=8e-3)
    generate_until = 0.36
    passes = 2
    brief_answers = True
    loss_at_4_bits = 0.03

    def conflict(self, *, student: bool, size: bool, quant: Quant | None) -> str | None:
        if student and not size:
            return "--method prune cuts the --student. Add --size, or use --method align."
        return None

    def candidates(self, request: DraftRequest) -> list[Candidate]:
        def cut(source: Weights, size: str | int) -> Candidate:
            k_quant = bool(request.quant and request.quant.is_k_quant)
            shape = student_shape(source.family, source.shape, size, k_quant=k_quant)
            return Candidate(self, shape, source)

        teacher = request.teacher
        if teacher.opaque and not request.student:
            if request.size or request.method == self.name:
                raise DistillError(teacher.opaque)
            return []
        if request.size or request.method == self.name:
            return [cut(request.student or teacher, request.size or _USUAL_SIZE)]
        if request.student:
            return []
        found = []
        for source, size in ((teacher, _USUAL_SIZE), (teacher, "10%"), (request.sibling, "60%")):
            if source:
                with suppress(DistillError):  # No shape has that size.
                    found.append(cut(source, size))
        return found

    def forecast(self, candidate: Candidate, teacher: Shape, text: float) -> float:
        """A small sibling has less to spare than the teacher, so a cut harms it more."""
        source = candidate.source.shape
        whole, harm = (
            (0.9, 0.36) if source == teacher else (sibling_agreement(teacher, source), 0.72)
        )
        kept = candidate.trained_parameters / (source.layers * source.block_parameters)
        return whole * kept ** (harm * _HARM_LEFT**text)

    def work(self, candidate: Candidate, written_tokens: int) -> Work:
        tokens = calibration_tokens(written_tokens, candidate.shape)
        return pruning_work(candidate.source.shape, candidate.shape, tokens)

    def caveat(self, candidate: Candidate) -> str | None:
        shape = candidate.shape
        if not is_deep_cut(candidate.source.shape, shape) or has_room_to_copy(shape):
            return None
        return (
            "A cut this deep loses the skill of copying from its context, and this student has "
            "too few heads or channels for the circuit that restores it. It will "
            "agree less on summaries, edits and retrieval until it has trained on far more text."
        )

    def check_student(self, student: Weights, vocabulary: Vocabulary, target: object) -> None:
        if not same_language(vocabulary.tokens, vocabulary_of(student.path).tokens):
            raise DistillError(
                f"{student.name} has another vocabulary than {target}, so it can't be cut. "
                "Drop --size, or give it that vocabulary first with: distill export --match"
            )

    def initialise(self, candidate: Candidate, materials: Materials) -> Untrained:
        from distill.pruning.cut import Request, cut

        source = candidate.source
        target = materials.target
        shape = candidate.shape
        tokens = calibration_tokens(materials.written_tokens, shape)
        samples, held_out = for_a_draft(materials.samples, own_passages(target).choosing, tokens)
        held_out = [sample[: shape.context] for sample in held_out]
        if source is not materials.teacher:
            rows = source_rows(target.vocabulary.tokens, vocabulary_of(source.path).tokens)
            samples, held_out = renumbered(samples, rows), renumbered(held_out, rows)
        where = materials.device, materials.scratch
        made = cut(Request(source, shape, samples, held_out, *where, materials.seed, draft=True))
        return Untrained(*in_vocabulary(target, source, made.shape, made.read), result=made.result)

    def frozen_layers(self, candidate: Candidate, start: Initialised) -> int:
        """Under LayerNorm, training the first layer breaks the copying circuit in the second."""
        return int(bool(start.copying_channels) and candidate.shape.layer_norm)

    def finish(
        self, learner: "Learner", start: Initialised, held_out: list[Sample], result: Trained
    ) -> None:
        from distill.methods.prune.gain import tune_gain

        if start.copying_channels:
            channels = slice(*start.copying_channels)
            result.copying_gain, result.agreement = tune_gain(learner, channels, held_out)

    def f16_layers(self, start: Initialised) -> int:
        """After a deep cut, the first token's state is too sensitive to rounding in two layers."""
        return 2 if start.copying_channels else 0
