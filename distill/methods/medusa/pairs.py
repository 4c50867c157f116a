"""A Medusa head learns from pairs: a state of the teacher, and its row a few tokens later."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from distill.formats.samples import Role, Sample


def pairs(
    samples: Sequence[Sample],
    ahead: int,
    share: float,
    rng: np.random.Generator,
    device: torch.device,
) -> tuple[Tensor, np.ndarray]:
    """Samples a `share` of the teacher's states, and its rows so far `ahead` of each."""
    states = []
    rows = []
    for sample in samples:
        has_loss = (sample["role"][:-ahead] > 0) & (sample["role"][ahead:] >= Role.ASKED)
        at = np.flatnonzero(has_loss & (rng.random(len(has_loss)) < share))
        states.append(sample["features"][at])
        rows.append(sample[at + ahead])
    return torch.from_numpy(np.concatenate(states)).to(device).float(), np.concatenate(rows)


def column(rows: np.ndarray, name: str, device: torch.device) -> Tensor:
    return torch.from_numpy(rows[name].copy()).to(device)
