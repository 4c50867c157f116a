"""Estimates how much KL each matrix's rounding adds, from the Fisher information."""

from collections import defaultdict
from functools import partial

import torch
from torch import Tensor

from distill.compute.block import Block
from distill.compute.linear import Linear, differentiable_linear
from distill.formats.samples import Sample
from distill.train.rounding.grid import Grid
from distill.train.rounding.network import Network

_ROWS = 128  # of logits, held at once


def harms(
    network: Network, grids: dict[str, Grid], samples: list[Sample], seed: int
) -> dict[str, float]:
    """Gives each matrix's KL for a token, if it alone were rounded."""
    sums: dict[str, float] = defaultdict(float)
    ups = ["gate", "up"] if network.shape.gated else ["up"]

    def probed(linear: Linear, names: list[str], x: Tensor) -> Tensor:
        def add(gradient: Tensor) -> None:
            sizes = [len(network.tensors[name]) for name in names]
            for name, own in zip(names, gradient.split(sizes, 1), strict=True):
                error = grids[name].weights() - network.tensors[name]
                changes = (own * (x.detach() @ error.T)).sum(1)
                # The whole sample's sum is the true measure, but the tokens' own are steadier.
                sums[name] += float(changes.square().sum() + changes.sum().square()) / 2

        output = linear(x).requires_grad_()
        output.register_hook(add)
        return output

    def block(layer: int) -> Block:
        made = network.block(layer, differentiable_linear)
        for product, parts in {"qkv": "qkv", "o": "o", "up": ups, "down": ["down"]}.items():
            if (names := [f"{layer}.{part}.weight" for part in parts])[0] in grids:
                setattr(made, product, partial(probed, getattr(made, product), names))
        return made

    random = torch.Generator(network.head.device).manual_seed(seed)
    count = 0
    for sample in samples:
        hidden = network.hidden([sample], block)[network.field([sample], "role") > 0]
        hidden.backward(
            torch.cat([_score(rows, network.head, random) for rows in hidden.split(_ROWS)])
        )
        count += len(hidden)
    return {name: total / count / 2 for name, total in sums.items()}


@torch.no_grad()
def _score(hidden: Tensor, head: Tensor, random: torch.Generator) -> Tensor:
    """Draws a gradient whose covariance is the Fisher information of the model's own prediction."""
    cumulative = (hidden @ head.T).softmax(1).cumsum(1)
    draws = torch.rand(len(hidden), 2, generator=random, device=head.device)
    first, second = torch.searchsorted(cumulative, draws).clamp_max(len(head) - 1).T
    return (head[first] - head[second]) / 2**0.5
