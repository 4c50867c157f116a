"""Which directions of the residual stream a narrower student keeps."""

import torch
from torch import Tensor

from distill.compute.block import Tensors, head_of, standardise
from distill.prune.trace import Trace

_STATES = 8  # depths that are looked at


def principal_directions(trace: Trace, outer: Tensors, width: int) -> Tensor:
    """An orthonormal [teacher width, width] basis for the stream and the head together."""
    shape = trace.teacher.shape
    if width == shape.hidden:
        return torch.eye(width, device=trace.text.device)
    depths = torch.linspace(1, shape.layers, _STATES).round().int().unique().tolist()
    stream = sum(_spread(standardise(trace.entering(depth)[::2], shape)) for depth in depths)
    moments = stream / len(depths) + _spread(head_of(outer))
    basis: Tensor = (
        torch.linalg.eigh(moments.cpu().double())
        .eigenvectors[:, -width:]
        .float()
        .to(moments.device)
    )
    # A norm's gain is diagonal, so turn the basis until the final gain is as near that as can be.
    gain = basis.T @ (outer["norm.weight"][:, None] * basis)
    turn: Tensor = torch.linalg.eigh(gain.cpu()).eigenvectors
    return basis @ turn.to(basis.device)


def _spread(rows: Tensor) -> Tensor:
    """Second moments, in units of a typical channel's: a few huge ones must not set the scale."""
    moments = rows.T @ rows
    return moments / rows.var(0).median() / len(rows)
