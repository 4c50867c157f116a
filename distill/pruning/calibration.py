"""Prepares the text that the cut is measured and repaired on."""

from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np

from distill.formats.samples import Sample, first_tokens, joined, opening_of, opens_with

_JOINED = (1, 1, 4, 1, 1)  # conversations in each sequence
_OWN_HELD_OUT = 768  # tokens


def some_joined(samples: list[Sample], context: int) -> list[Sample]:
    rest = iter(samples)
    sizes = cycle(_JOINED)
    opening = opening_of(samples)
    groups = ([first, *islice(rest, next(sizes) - 1)] for first in rest)
    return [sequence for group in groups for sequence in joined(group, opening, context)]


def for_a_draft(
    samples: Sequence[Sample], passages: list[Sample], tokens: int
) -> tuple[list[Sample], list[Sample]]:
    """Gives `tokens` to fit on, and held-out text: a little of the teacher's, and passages.

    A draft reads everything through the chat template, so the passages get its opening.
    """
    start = opening_of(samples)
    opening = next(own for own in samples if opens_with(own, start))[: len(start)]
    own = first_tokens(samples[: -len(samples) // 8 - 1 : -1], _OWN_HELD_OUT)
    quoted = [np.concatenate([opening, passage]) for passage in first_tokens(passages, 512)]
    return first_tokens(samples[: -len(own)] or samples, tokens), [*quoted, *own]


def renumbered(samples: list[Sample], rows: np.ndarray) -> list[Sample]:
    """Rewrites samples in the ids of a model that has each token at these `rows`, or lacks it."""
    copies = [sample.copy() for sample in samples]
    for sample in copies:
        for field in ("token", "top"):
            sample[field] = rows[sample[field]].clip(0)
    return copies
