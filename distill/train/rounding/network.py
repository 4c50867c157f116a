"""Runs a whole student from its tensors, over samples that are laid end to end."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from distill.compute.attention import PackedAttention
from distill.compute.block import Block, Tensors, embed, head_of, normalise
from distill.compute.linear import MakeLinear, exact_linear
from distill.families.shape import Shape
from distill.formats.samples import TOP_K, Sample
from distill.train.loss import kl_loss, loss_of_logits
from distill.train.rounding.grid import Grid

_ROWS = 128  # of logits, held at once


@dataclass(frozen=True)
class Network:
    """It multiplies in float32, since the noise of bfloat16 would pass for the rounding's own."""

    shape: Shape
    tensors: Tensors

    @property
    def head(self) -> Tensor:
        return head_of(self.tensors)

    def block(self, layer: int, make: MakeLinear = exact_linear) -> Block:
        own = {name: self.tensors[f"{layer}.{name}"] for name in self.shape.block_tensors()}
        return Block(self.shape, own, make)

    def embedded(self, samples: list[Sample]) -> tuple[Tensor, PackedAttention]:
        attention = PackedAttention(self.shape, list(map(len, samples)), self.head.device)
        tokens = self.field(samples, "token").long()
        return embed(self.tensors, tokens, attention.positions), attention

    def hidden(self, samples: list[Sample], block: Callable[[int], Block] | None = None) -> Tensor:
        """Gives what the head reads at every position."""
        x, attention = self.embedded(samples)
        for layer in range(self.shape.layers):
            x = (block or self.block)(layer)(x, attention.at(layer)).output
        return normalise(x, self.shape, self.tensors, "norm")

    def field(self, samples: list[Sample], name: str) -> Tensor:
        rows = np.concatenate([sample[name] for sample in samples])
        return torch.from_numpy(rows).to(self.head.device)


def on_grids(network: Network, grids: dict[str, Grid]) -> Network:
    """Gives the network as llama.cpp will hold it, with its steps in 16 bits."""
    stored = {name: replace(g, steps=g.steps.half().float()) for name, g in grids.items()}
    return replace(network, tensors=network.tensors | {n: g.weights() for n, g in stored.items()})


@torch.no_grad()
def divergence(whole: Network, other: Network, samples: list[Sample]) -> float:
    """Gives the `other`'s KL from the `whole` network, where the teacher wrote."""
    written = whole.field(samples, "role") > 0
    losses = []
    parts = (network.hidden(samples)[written].split(_ROWS) for network in (whole, other))
    for wanted, own in zip(*parts, strict=True):
        logprob, top = (wanted @ whole.head.T).log_softmax(1).topk(TOP_K)
        losses.append(loss_of_logits(kl_loss, own @ other.head.T, top, logprob))
    return float(torch.cat(losses).mean())
