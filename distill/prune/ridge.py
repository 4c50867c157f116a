"""Weighted least squares that falls back on a prior where the text says little."""

import torch
from torch import Tensor

_SHRINKAGE = 0.01


class Ridge:
    """Factorises the inputs [tokens, in] once, for any number of fits."""

    def __init__(self, inputs: Tensor, weights: Tensor) -> None:
        self.inputs, self._weighted = inputs, inputs * (weights / weights.sum())[:, None]
        self._gram = self._weighted.T @ inputs
        gram = self._gram.cpu().double()
        scale = gram.diagonal()
        shrinkage = _SHRINKAGE * max(1, 8 * inputs.shape[1] / len(inputs))
        scale += shrinkage * (scale + scale.mean()) / 2 + 1e-20
        self._factor = torch.linalg.cholesky(gram)

    def fit(self, outputs: Tensor, prior: Tensor) -> Tensor:
        """The [out, in] matrix that maps the inputs to `outputs`."""
        unexplained = self._weighted.T @ outputs - self._gram @ prior.T
        return prior + torch.cholesky_solve(unexplained.cpu().double(), self._factor).T.float().to(
            prior.device
        )
