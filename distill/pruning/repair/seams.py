"""Distils a depth cut around its seams, which are the layers that a gap follows.

A few layers past the last seam, the student's stream is also turned toward the teacher's. That
says far more about each token than its likeliest successors do, and a short run lacks text most.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from distill.compute.attention import PackedAttention
from distill.compute.device import to_device
from distill.models.weights import Weights
from distill.pruning.trace import fastest_block
from distill.train.batches import Batch
from distill.train.learner import Guesses
from distill.train.model import ModelLearner
from distill.train.sharding import blocks_of

_TRAINED = range(-2, 5)  # layers from a seam; the others stay the teacher's own
_FADING = 0.8  # of the rate, with each layer away from a seam
_STREAM_WEIGHT = 1.5  # of the logarithm of the cosine distance, beside the KL


class SeamLearner(ModelLearner):
    """`spans` has the bounds of the teacher's layers that each of the student's stands for."""

    def __init__(
        self, folder: Path, device: torch.device, teacher: Weights, spans: list[list[int]]
    ) -> None:
        seams = [layer for layer, (start, stop) in enumerate(spans) if stop - start > 1]
        shares = [
            max((_FADING ** abs(n - seam) for seam in seams if n - seam in _TRAINED), default=0)
            for n in range(len(spans))
        ]
        super().__init__(folder, device, shares=shares)
        first = max(seams[0] + _TRAINED.start, 0)
        last = min(seams[-1] + _TRAINED.stop, len(spans) - 1)
        self._shape = teacher.shape
        self._teachers = {
            layer: fastest_block(teacher, device, layer) for layer in range(first, spans[last][1])
        }
        blocks = blocks_of(self.model)
        blocks[first].register_forward_pre_hook(self._keep_entering)
        blocks[last].register_forward_hook(self._keep_leaving)

    def guesses(self, batch: Batch, rng: np.random.Generator | None) -> Iterator[Guesses]:
        (guesses,) = super().guesses(batch, rng)
        if rng and len(guesses.rows):
            rows = to_device(guesses.rows, self.device)
            own = self._leaving.squeeze(0).index_select(0, rows).float()
            wanted = self._teachers_stream(batch.lengths).index_select(0, rows)
            distance = 1 - functional.cosine_similarity(own, wanted).mean()
            loss = _STREAM_WEIGHT * distance.clamp_min(1e-6).log()
            (pull,) = torch.autograd.grad(loss, self._leaving)
            self._leaving.register_hook(pull.add)
        yield guesses

    @torch.no_grad()
    def _teachers_stream(self, lengths: list[int]) -> Tensor:
        attend = PackedAttention(self._shape, lengths, self.device)
        x = self._entering[0, : sum(lengths)].float()
        for layer, block in self._teachers.items():
            x = block(x, attend.at(layer)).output
        return x

    def _keep_entering(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._entering = inputs[0]

    def _keep_leaving(
        self, module: nn.Module, inputs: object, output: Tensor | tuple[Tensor]
    ) -> None:
        self._leaving: Tensor = output[0] if isinstance(output, tuple) else output
