"""Weighted least squares that falls back on a prior where the text says little."""

from collections.abc import Iterable

import torch
from torch import Tensor

_SHRINKAGE = 0.01


def ridge(batches: Iterable[tuple[Tensor, Tensor, Tensor]], prior: Tensor) -> Tensor:
    """The [out, in] matrix that maps inputs to outputs. A batch is those two, and their weights."""
    width, tokens = prior.shape[1], 0
    gram, unexplained = prior.new_zeros(width, width), prior.new_zeros(width, len(prior))
    for inputs, outputs, weights in batches:
        weighted = (inputs * weights[:, None]).T
        gram.addmm_(weighted, inputs)
        unexplained.addmm_(weighted, outputs)
        tokens += len(inputs)
    unexplained.addmm_(gram, prior.T, alpha=-1)
    gram = gram.cpu().double()
    scale = gram.diagonal()
    scale += _SHRINKAGE * max(1, 8 * width / tokens) * (scale + scale.mean()) / 2 + 1e-20
    gram = torch.linalg.cholesky(gram)
    change = torch.cholesky_solve(unexplained.cpu().double(), gram)
    return prior + change.T.float().to(prior.device)
