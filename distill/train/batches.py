"""Makes padded batches of samples, in an order that depends only on the seed."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor

from distill.formats.cache import ROW, Role, Sample, joined, opening_of


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [samples, length], padded on the right, where causal attention can't see
    has_loss: Tensor  # [samples, length]: where the loss is taken
    top: Tensor  # [has_loss, k]
    logprob: Tensor  # [has_loss, k]

    @classmethod
    def of(
        cls,
        samples: list[Sample],
        device: torch.device,
        least: Role = Role.ASKED,
        positions: np.ndarray | None = None,
    ) -> "Batch":
        """Takes every position, or only these, which may lie beyond the end."""
        positions = np.arange(max(map(len, samples))) if positions is None else positions
        rows = np.zeros((len(samples), len(positions)), ROW)
        for row, sample in zip(rows, samples, strict=True):
            inside = positions[positions < len(sample)]
            for field in ROW.names or ():
                row[field][: len(inside)] = sample[field][inside]
        has_loss = rows["role"] >= least
        arrays = (
            rows["token"].astype(np.int64),
            has_loss,
            rows["top"][has_loss].astype(np.int64),
            rows["logprob"][has_loss].astype(np.float32),
        )
        return cls(*(torch.from_numpy(array).to(device) for array in arrays))


def grouped(samples: list[Sample], tokens: int) -> list[list[Sample]]:
    """Makes groups of about `tokens`, each of like lengths."""
    groups: list[list[Sample]] = [[]]
    for sample in sorted(samples, key=len):
        if sum(map(len, groups[-1])) + len(sample) / 2 > tokens and groups[-1]:
            groups.append([])
        groups[-1].append(sample)
    return groups


def endless(
    samples: list[Sample], tokens: int, context: int, seed: int, first: int = 0
) -> Iterator[list[Sample]]:
    """Starts at the batch `first`. Every other batch is joined into long conversations."""
    opening = opening_of(samples)
    places = count()
    for epoch in count():
        rng = np.random.default_rng([seed, epoch])
        groups = grouped([samples[i] for i in rng.permutation(len(samples))], tokens)
        for number, index in enumerate(rng.permutation(len(groups))):
            if next(places) >= first:
                yield joined(groups[index], opening, context) if number % 2 else groups[index]
