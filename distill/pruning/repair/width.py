"""Chooses which directions of the residual stream a narrower student keeps."""

from collections.abc import Iterable

import torch
from torch import Tensor

from distill.compute.block import load_head, standardise
from distill.pruning.trace import Trace

_STATES = 8  # depths that are looked at
_MOST_HEAD = 1 << 28  # weights; of a larger head, evenly spaced rows stand for all


def principal_directions(trace: Trace, width: int) -> Tensor:
    """Gives an orthonormal [teacher width, width] basis for the stream and the head together."""
    if width == trace.teacher.shape.hidden:
        return torch.eye(width, device=trace.device)
    basis = _eigenvectors(_moments(trace))[:, -width:]
    # A norm's gain is diagonal, so turn the basis until the final gain is as near that as can be.
    gain = torch.from_numpy(trace.teacher.read("norm.weight")).to(trace.device)
    return basis @ _eigenvectors(basis.T @ (gain[:, None] * basis))


def largest_channels(trace: Trace, width: int) -> Tensor:
    """A cut without repair keeps these."""
    shape = trace.teacher.shape
    states = (
        trace.entering(depth, c) for depth in _depths(shape.layers) for c in trace.fitting[:4]
    )
    sizes = torch.stack([standardise(x, shape).square().sum(0) for x in states]).sum(0)
    return sizes.topk(width).indices.sort().values


def _depths(layers: int) -> list[int]:
    return torch.linspace(1, layers, _STATES).round().int().unique().tolist()


def _moments(trace: Trace) -> Tensor:
    shape = trace.teacher.shape
    head = load_head(trace.teacher, trace.device)["head.weight"]
    total = _spread(head[:: -(-head.numel() // _MOST_HEAD)].split(4096))
    del head
    depths = _depths(shape.layers)
    for depth in depths:
        states = (standardise(trace.entering(depth, chunk)[::2], shape) for chunk in trace.fitting)
        total.add_(_spread(states), alpha=1 / len(depths))
    return total


def _spread(batches: Iterable[Tensor]) -> Tensor:
    """Gives second moments in units of a typical channel's, so that outliers set no scale."""
    rest = iter(batches)
    first = next(rest)
    products = first.T @ first
    sums = first.sum(0)
    count = len(first)
    for rows in rest:
        products.addmm_(rows.T, rows)
        sums = sums + rows.sum(0)
        count = count + len(rows)
    return products.div_((products.diagonal() - sums.square() / count).median())


def _eigenvectors(matrix: Tensor) -> Tensor:
    where = "cpu" if matrix.is_mps else matrix.device
    return torch.linalg.eigh(matrix.to(where)).eigenvectors.to(matrix.device)
