"""Trains a rounded student's steps and norms, so that it predicts as it did unrounded.

The codes stay as they are: in a short run, flipping them adds more noise than it takes away.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from distill.compute.device import compute_dtype
from distill.compute.linear import Linear, differentiable_linear
from distill.formats.samples import TOP_K, Sample, opening_of
from distill.train.loss import (
    clip_by_token,
    kl_loss,
    loss_and_gradient,
    loss_of_logits,
    sampled_columns,
)
from distill.train.optimiser import RelativeAdam
from distill.train.recipe import rate_at
from distill.train.rounding.grid import Grid
from distill.train.rounding.network import Network
from distill.train.stream import Stream

_RATE = 2e-3
_STEP_SHARE = 0.35  # of the rate
_TEACHER_WEIGHT = 0.25  # beside the unrounded student's 1
_BATCH = 700  # tokens
_ROWS = 128  # of logits, held at once


def on_grids(network: Network, grids: dict[str, Grid]) -> Network:
    """Gives the network as llama.cpp will hold it, with its steps in 16 bits."""
    stored = {name: replace(g, steps=g.steps.half().float()) for name, g in grids.items()}
    return replace(network, tensors=network.tensors | {n: g.weights() for n, g in stored.items()})


def tuned(
    whole: Network,
    grids: dict[str, Grid],
    samples: list[Sample],
    seed: int,
    used: Callable[[int], float],
) -> tuple[Network, int]:
    """Gives it, and the tokens that it took. `used` says what share of the allowance those are."""
    layers = tuple(name.partition(".")[0] + "." for name in grids)
    names = (
        name for name in whole.tensors if "norm" in name and name.startswith((*layers, "norm"))
    )
    norms = {name: whole.tensors[name].clone().requires_grad_() for name in names}
    steps = {name: grid.steps.clone().requires_grad_() for name, grid in grids.items()}
    scales = {name: _STEP_SHARE * own.detach().abs() for name, own in steps.items()}
    scales |= {name: own.detach().abs().median().expand_as(own) for name, own in norms.items()}
    optimiser = RelativeAdam(steps | norms, scales)
    grids = {name: replace(grid, steps=steps[name]) for name, grid in grids.items()}
    rng = np.random.default_rng(seed)
    tokens = 0
    stream = Stream(samples, opening_of(samples), whole.shape.context, seed)
    for step, batch in enumerate(stream.batches(_BATCH)):
        if (done := used(tokens)) >= 1:
            break
        weights = {name: grid.weights() for name, grid in grids.items()}
        _learn(replace(whole, tensors=whole.tensors | norms | weights), whole, batch, rng)
        optimiser.step(rate_at(_RATE, step, done))
        tokens += sum(map(len, batch))
    with torch.no_grad():
        kept = {name: norm.detach() for name, norm in norms.items()}
        return on_grids(replace(whole, tensors=whole.tensors | kept), grids), tokens


@torch.no_grad()
def divergences(whole: Network, others: list[Network], samples: list[Sample]) -> list[float]:
    """Gives each one's KL from the `whole` network, where the teacher wrote."""
    written = whole.field(samples, "role") > 0
    top, logprob = _likeliest(whole.hidden(samples)[written], whole.head)
    found = []
    for other in others:
        parts = (x.split(_ROWS) for x in (other.hidden(samples)[written], top, logprob))
        losses = [
            loss_of_logits(kl_loss, rows @ other.head.T, *wanted)
            for rows, *wanted in zip(*parts, strict=True)
        ]
        found.append(float(torch.cat(losses).mean()))
    return found


def _learn(network: Network, whole: Network, batch: list[Sample], rng: np.random.Generator) -> None:
    """The student's own predictions are there for every position, the prompt's too."""
    with torch.no_grad():
        wanted = whole.hidden(batch, lambda layer: whole.block(layer, differentiable_linear))
        own = _likeliest(wanted, whole.head)
    hidden = network.hidden(batch, lambda layer: network.block(layer, _clipped_linear))

    def gradient(rows: Tensor, top: Tensor, logprob: Tensor) -> Tensor:
        columns = sampled_columns(whole.head, top.cpu().numpy(), rng, compute_dtype(rows.device))
        return loss_and_gradient(kl_loss, rows, columns, logprob)[1]

    total = gradient(hidden, *own)
    written = whole.field(batch, "role") > 0
    top, logprob = (whole.field(batch, name)[written] for name in ("top", "logprob"))
    total[written] += _TEACHER_WEIGHT * gradient(hidden[written], top.long(), logprob.float())
    hidden.backward(total)


def _likeliest(hidden: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
    parts = [(rows @ head.T).log_softmax(1).topk(TOP_K) for rows in hidden.split(_ROWS)]
    return torch.cat([part.indices for part in parts]), torch.cat([part.values for part in parts])


def _clipped_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    linear = differentiable_linear(weight, bias)
    return lambda x: clip_by_token(linear(x))
