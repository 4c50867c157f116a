"""Swaps a text's rare words for others, so that a student must copy them from the context.

On a second pass, a weak student would rather recall such a word than learn to copy it.
"""

import numpy as np

from distill.formats.samples import Sample, Samples

_RARE = 0.05  # A rare token is in at most this share of the conversations.
_SWAPPED = 0.6  # of the rare tokens that a conversation repeats
_COUNTED = 1_000_000  # rows


def rare_tokens(samples: Samples) -> np.ndarray:
    some = samples.spread(_COUNTED)
    each = np.concatenate([np.unique(sample["token"]) for sample in some])
    tokens, conversations = np.unique(each, return_counts=True)
    return tokens[conversations <= _RARE * len(some) + 1]


def swapped(sample: Sample, rare: np.ndarray, rng: np.random.Generator) -> Sample:
    """The teacher's predictions follow a swap from the token's first use on."""
    tokens, firsts, uses = np.unique(sample["token"], return_index=True, return_counts=True)
    chosen = np.isin(tokens, rare) & (uses > 1) & (rng.random(len(tokens)) < _SWAPPED)
    if not chosen.any():
        return sample
    old, firsts = tokens[chosen], firsts[chosen]
    new = rng.choice(rare, len(old), replace=False)
    sample = sample.copy()
    for field in (sample["token"][:, None], sample["top"]):
        places = old.searchsorted(field).clip(max=len(old) - 1)
        is_due = (old[places] == field) & (np.arange(len(sample))[:, None] >= firsts[places])
        field[is_due] = new[places[is_due]]
    return sample
