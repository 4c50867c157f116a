"""Tuning trains a head that exists further, for this target and this text. It keeps its format."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distill.compute.work import Work
from distill.families.family import Config, Family
from distill.families.shape import HeadShape, Shape
from distill.formats.quant import Quant
from distill.methods.head import HeadKind
from distill.methods.method import Candidate, DraftRequest, Materials, Method, Untrained
from distill.models.weights import Weights, open_teacher, outline
from distill.train.recipe import Recipe
from distill.util.files import read_json

if TYPE_CHECKING:
    import torch

    from distill.train.learner import Learner

_UNHEARD = 0.55  # A head that was not auditioned is taken to agree on this much.


class Tune(Method):
    name = "tune"
    title = "a tuned head"
    recipe = Recipe(7e-4)
    generate_until = 0.55
    passes = 3
    loss_at_4_bits = 0.005
    rounded = False
    improves = True
    falls_back = False

    def conflict(self, *, student: bool, size: bool, quant: Quant | None) -> str | None:
        return "a head that is tuned keeps its size. Drop --size." if size else None

    def obstacle(self, request: DraftRequest) -> str | None:
        if not request.heads:
            return "No head of this target was found, and none is the --student"
        kind = request.heads[0][0]
        return kind.training_obstacle(request, is_named=request.method == self.name)

    def candidates(self, request: DraftRequest) -> list[Candidate]:
        target = request.target or request.teacher.path
        vocab = open_teacher(target).shape.vocab if request.heads else 0
        found = []
        for kind, head in request.heads:
            shape = _with_vocab(head.shape, vocab)
            found.append(Candidate(TuneKind(kind, target, _family(head, shape)), shape, head))
        return found

    def forecast(self, candidate: Candidate, teacher: Shape, text: float) -> float:
        """A head that agrees little on this text has more to gain from it."""
        own = candidate.agreement or _UNHEARD
        return own + max(0.75 - own, 0) * min(max(0.3 + 0.08 * text, 0.05), 0.8)

    def work(self, candidate: Candidate, written_tokens: int) -> Work:
        work = super().work(candidate, written_tokens)
        return replace(work, memory=2 * work.memory)  # The teacher's table is beside its own.

    def initialise(self, candidate: Candidate, materials: Materials) -> Untrained:
        from distill.methods.tune.start import with_new_vocabulary

        assert isinstance(candidate.shape, HeadShape)
        return with_new_vocabulary(candidate.source, candidate.shape, materials)


@dataclass
class TuneKind(Tune):
    """This tunes one head, of this `kind`, for the model at `target`."""

    kind: HeadKind
    target: Path
    family: Family | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A family can't be sent to another worker, which reads it from the folder instead."""
        return TuneKind, (self.kind, self.target)

    def captured(self, shape: HeadShape) -> tuple[int, ...]:
        depth, state = outline(self.target).depth, self.kind.past_the_last[0]
        return tuple(state if layer == depth else layer for layer in shape.target_layers)

    def timed_shape(self, candidate: Candidate, target: Shape) -> Shape:
        shape = _with_vocab(candidate.shape, target.vocab)
        layers = tuple(min(layer, target.layers - 1) for layer in shape.target_layers)
        hidden = target.hidden if shape.hidden == shape.target_hidden else shape.hidden
        return replace(shape, hidden=hidden, target_hidden=target.hidden, target_layers=layers)

    def learner(self, folder: Path, device: "torch.device", frozen_layers: int) -> "Learner":
        head = Weights(folder, head=self.kind.family_of(folder, outline(self.target)))
        return self.kind.learner_of(head, device, open_teacher(self.target))


def _with_vocab(shape: Shape, vocab: int) -> HeadShape:
    """A fine-tune may have added tokens."""
    assert isinstance(shape, HeadShape)
    is_trimmed = shape.draft_vocab < min(shape.vocab, vocab)
    return replace(shape, vocab=vocab, draft_vocab=shape.draft_vocab if is_trimmed else vocab)


def _family(head: Weights, shape: HeadShape) -> Family:
    """The run's folders keep the config and the tensors' names of a folder that it came as."""
    family = replace(head.family, read_config=lambda config: shape)
    if head.gguf:
        return family
    config = _resized(read_json(head.path / "config.json"), shape)
    return replace(family, write_config=lambda shape: config)


def _resized(config: Config, shape: HeadShape) -> Config:
    sizes = {"vocab_size": shape.vocab, "draft_vocab_size": shape.draft_vocab}
    return {
        key: _resized(value, shape) if isinstance(value, dict) else value and sizes.get(key, value)
        for key, value in config.items()
    }
