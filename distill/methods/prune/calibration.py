"""Prepares the text that the cut is measured and repaired on."""

from itertools import cycle, islice

import numpy as np

from distill.formats.cache import Sample, joined, opening_of

_JOINED = (1, 1, 4, 1, 1)  # conversations in each sequence


def some_joined(samples: list[Sample], context: int) -> list[Sample]:
    rest = iter(samples)
    sizes = cycle(_JOINED)
    opening = opening_of(samples)
    groups = ([first, *islice(rest, next(sizes) - 1)] for first in rest)
    return [sequence for group in groups for sequence in joined(group, opening, context)]


def renumbered(samples: list[Sample], rows: np.ndarray) -> list[Sample]:
    """Rewrites samples in the ids of a model that has each token at these `rows`, or lacks it."""
    copies = [sample.copy() for sample in samples]
    for sample in copies:
        for field in ("token", "top"):
            sample[field] = rows[sample[field]].clip(0)
    return copies
