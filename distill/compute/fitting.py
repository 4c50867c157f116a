"""These fits need no training: ridge and logistic regression, and whitening."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from distill.util.ridge import penalties

_FLOOR = 0.01  # This share of the median variance is added to each, so that none is blown up.
_SHRINKAGES = (0.01, 0.05, 0.25, 1.25, 6, 30)
_DOUBT = 0.25  # a logistic weight's penalty, for each input
_NEWTON_STEPS = 8

Batch = tuple[Tensor, Tensor, Tensor]  # inputs, outputs, and how much each row counts


class Ridge:
    """Fits an [out, in] matrix, which stays near `prior` where the text says little."""

    def __init__(self, prior: Tensor, per_input: float = 0.5) -> None:
        width = prior.shape[1]
        self._prior = prior
        self._per_input = per_input
        self._tokens = 0
        self._gram = prior.new_zeros(width, width)
        self._products = prior.new_zeros(width, len(prior))

    def add(self, inputs: Tensor, outputs: Tensor, weights: Tensor) -> None:
        weighted = (inputs * weights[:, None]).T
        self._gram.addmm_(weighted, inputs)
        self._products.addmm_(weighted, outputs)
        self._tokens += len(inputs)

    def solve(self, shrinkage: float) -> Tensor:
        unexplained = self._products.addmm(self._gram, self._prior.T, alpha=-1).cpu().double()
        gram = self._gram.cpu().double()
        energy = gram.diagonal()
        energy += penalties(energy, self._tokens, shrinkage, self._per_input)
        gram = torch.linalg.cholesky(gram)
        change = torch.cholesky_solve(unexplained, gram)
        return self._prior + change.T.float().to(self._prior.device)


def ridge(batches: Iterable[Batch], held_out: Sequence[Batch], prior: Tensor) -> Tensor:
    """Shrinks toward `prior` for as long as that helps on the held-out batches."""

    def error(matrix: Tensor) -> float:
        return sum(float(w @ (y - x @ matrix.T).square().sum(1)) for x, y, w in held_out)

    regression = Ridge(prior)
    for batch in batches:
        regression.add(*batch)
    best, least = prior, math.inf
    for shrinkage in _SHRINKAGES:
        fitted = regression.solve(shrinkage)
        if not (loss := error(fitted)) < least:
            break
        best, least = fitted, loss
    return prior if error(prior) < least else best


def fit(inputs: Tensor, outputs: Tensor) -> Tensor:
    """Fits an [out, in] matrix that has no weights to inherit."""
    regression = Ridge(inputs.new_zeros(outputs.shape[1], inputs.shape[1]), per_input=0)
    regression.add(inputs, outputs, inputs.new_ones(len(inputs)))
    return regression.solve(0.02)


def whitening(rows: Tensor, count: int, power: float = 1) -> tuple[Tensor, Tensor]:
    """Maps into the `count` main directions, [width, count], and back. The mean is the first.

    A `power` under 1 only partly levels their variances.
    """
    variances, directions = torch.linalg.eigh((rows.T @ rows / len(rows)).cpu().double())
    variances = variances.flip(0)[:count].clamp_min(0)
    directions = directions.flip(1)[:, :count]
    variances += _FLOOR * variances.median() + 1e-6 * variances.mean()
    spreads = variances ** (power / 2)
    spreads[0] = spreads[1] * (variances[0] / variances[1]).sqrt()  # the mean must not dominate
    spreads *= (variances / spreads**2).mean().sqrt()
    into = directions / spreads
    back = (directions * spreads).T
    return into.float().to(rows.device), back.float().to(rows.device)


def logistic(inputs: Tensor, chances: Tensor) -> tuple[Tensor, Tensor]:
    """Fits a logistic regression by Newton steps. Gives its [1, in] weight and its bias."""
    mean, spread = inputs.mean(0), inputs.std(0, correction=0).clamp_min(1e-6)
    x = torch.cat([(inputs - mean) / spread, inputs.new_ones(len(inputs), 1)], 1)
    penalty = torch.full_like(x[0], _DOUBT * x.shape[1])
    penalty[-1] = 1
    weights = torch.zeros_like(penalty)
    curvature = (x.T @ x / 4 + penalty.diag()).cpu()  # This bounds that of every step.
    factor = torch.linalg.cholesky(curvature.double())
    for _ in range(_NEWTON_STEPS):
        slope = x.T @ (chances - (x @ weights).sigmoid()) - penalty * weights
        weights += torch.cholesky_solve(slope.cpu().double()[:, None], factor)[:, 0].to(weights)
    weight = weights[:-1] / spread
    return weight[None], weights[-1:] - weight @ mean
