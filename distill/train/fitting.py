"""Closed-form fits on hidden states."""

import torch
from torch import Tensor

_SHRINKAGE = 0.02
_FLOOR = 0.01  # of the median variance; added to each, so that none is blown up


def fit(inputs: Tensor, outputs: Tensor) -> Tensor:
    """[out, in], by ridge regression."""
    gram = (inputs.T @ inputs).cpu().double()
    gram.diagonal().add_(_SHRINKAGE * max(1, 8 * len(gram) / len(inputs)) * gram.diagonal().mean())
    return torch.linalg.solve(gram, (inputs.T @ outputs).cpu().double()).T.float().to(inputs.device)


def whitening(rows: Tensor, count: int, power: float = 1) -> tuple[Tensor, Tensor]:
    """Maps into the `count` main directions, [width, count], and back. The mean is the first.

    A `power` under 1 only partly levels their variances.
    """
    variances, directions = torch.linalg.eigh((rows.T @ rows / len(rows)).cpu().double())
    variances, directions = variances.flip(0)[:count].clamp_min(0), directions.flip(1)[:, :count]
    variances += _FLOOR * variances.median() + 1e-6 * variances.mean()
    spreads = variances ** (power / 2)
    spreads[0] = spreads[1] * (variances[0] / variances[1]).sqrt()  # the mean must not dominate
    spreads *= (variances / spreads**2).mean().sqrt()
    into, back = directions / spreads, (directions * spreads).T
    return into.float().to(rows.device), back.float().to(rows.device)
