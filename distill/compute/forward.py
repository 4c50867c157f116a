"""Runs a whole model on torch, around whatever attention its caller has."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from distill.compute.block import Attend, Block, embed, head_of, load_block, load_outer, normalise
from distill.compute.linear import MakeLinear
from distill.models.weights import Weights


class Forward:
    def __init__(self, weights: Weights, device: torch.device, make: MakeLinear) -> None:
        self.shape = shape = weights.shape
        self.device = device
        self._outer = load_outer(weights, device)
        self.head = make(head_of(self._outer), None)
        self._outer.pop("head.weight", None)
        layers = range(shape.layers)
        self._blocks = [Block(shape, load_block(weights, n, device), make) for n in layers]

    @torch.no_grad()
    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        attention: Callable[[int], Attend],
        layers: Sequence[int] = (),
    ) -> tuple[Tensor, Tensor]:
        """Gives what the head reads, and side by side what entered these `layers`, by row.

        One past the last layer is what the head reads.
        """
        x = embed(self._outer, tokens, positions)
        entering = [x[:, :0]]
        for layer, block in enumerate(self._blocks):
            entering += [x] * layers.count(layer)
            x = block(x, attention(layer)).output
        x = normalise(x, self.shape, self._outer, "norm")
        return x, torch.cat(entering + [x] * layers.count(len(self._blocks)), 1)
