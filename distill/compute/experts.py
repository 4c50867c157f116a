"""Routes tokens through a mixture of experts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from distill.compute.linear import Linear


@dataclass(frozen=True)
class Routing:
    """A row is one token in one expert. Each expert's rows lie together."""

    tokens: Tensor
    weights: Tensor  # A token's sum to one.
    counts: list[int]  # of each expert's rows
    length: int  # in tokens

    @property
    def shares(self) -> Tensor:
        """A token's experts share its error by their squared weights, which changes them least."""
        return self.weights.square() / self.summed(self.weights.square())[self.tokens]

    def apply(self, linears: Sequence[Linear], rows: Tensor) -> Tensor:
        pairs = zip(linears, rows.split(self.counts), strict=True)
        return torch.cat([linear(own) for linear, own in pairs if len(own)])

    def combine(self, linears: Sequence[Linear], rows: Tensor) -> Tensor:
        return self.summed(self.apply(linears, rows))

    def summed(self, rows: Tensor) -> Tensor:
        """Adds up each token's rows."""
        return rows.new_zeros(self.length, *rows.shape[1:]).index_add(0, self.tokens, rows)


def route(logits: Tensor, used: int) -> Routing:
    best = logits.topk(used)
    experts, order = best.indices.flatten().sort(stable=True)
    counts = experts.bincount(minlength=logits.shape[1]).tolist()
    return Routing(order // used, best.values.softmax(1).flatten()[order], counts, len(logits))
