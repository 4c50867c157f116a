"""These fits are in closed form: ridge regression, and whitening."""

from collections.abc import Iterable

import torch
from torch import Tensor

_FLOOR = 0.01  # This share of the median variance is added to each, so that none is blown up.


def ridge(
    batches: Iterable[tuple[Tensor, Tensor, Tensor]],
    prior: Tensor,
    shrinkage: float = 0.01,
    per_input: float = 0.5,
) -> Tensor:
    """Fits an [out, in] matrix, which stays near `prior` where the text says little.

    A batch holds inputs, outputs and their weights. `per_input` is the share of an input's penalty
    that follows its own energy, and the rest follows the mean energy.
    """
    width = prior.shape[1]
    tokens = 0
    gram = prior.new_zeros(width, width)
    unexplained = prior.new_zeros(width, len(prior))
    for inputs, outputs, weights in batches:
        weighted = (inputs * weights[:, None]).T
        gram.addmm_(weighted, inputs)
        unexplained.addmm_(weighted, outputs)
        tokens += len(inputs)
    unexplained.addmm_(gram, prior.T, alpha=-1)
    gram = gram.cpu().double()
    energy = gram.diagonal()
    penalty = per_input * energy + (1 - per_input) * energy.mean()
    energy += shrinkage * max(1, 8 * width / tokens) * penalty + 1e-20
    gram = torch.linalg.cholesky(gram)
    change = torch.cholesky_solve(unexplained.cpu().double(), gram)
    return prior + change.T.float().to(prior.device)


def fit(inputs: Tensor, outputs: Tensor) -> Tensor:
    """Fits an [out, in] matrix that has no weights to inherit."""
    zeros = inputs.new_zeros(outputs.shape[1], inputs.shape[1])
    return ridge([(inputs, outputs, inputs.new_ones(len(inputs)))], zeros, 0.02, per_input=0)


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
