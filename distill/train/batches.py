"""Lays samples end to end. Every index is worked out on the host, so that no step waits."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from distill.formats.samples import Role, Sample


@dataclass(frozen=True)
class Batch:
    """A row is one token of any sample. Rows of the role `least`, or above, take a loss."""

    samples: list[Sample]
    least: Role = Role.ASKED

    def field(self, name: str) -> np.ndarray:
        return np.concatenate([sample[name] for sample in self.samples])

    @cached_property
    def lengths(self) -> list[int]:
        return [*map(len, self.samples)]

    @cached_property
    def positions(self) -> np.ndarray:
        return np.concatenate([np.arange(length) for length in self.lengths])

    @cached_property
    def has_loss(self) -> np.ndarray:
        return self.field("role") >= self.least

    def followed(self, rows: np.ndarray, ahead: int) -> np.ndarray:
        """Says of each row whether its sample has one that takes a loss so far `ahead`."""
        later = np.minimum(rows + ahead, len(self.positions) - 1)
        return self.has_loss[later] & (self.positions[later] == self.positions[rows] + ahead)
