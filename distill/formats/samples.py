"""A sample is the rows of one conversation. Many are read only as they are needed."""

from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from typing import Any, overload

import numpy as np

from distill.util.tokens import shared_prefix

TOP_K = 32

# One row a token. `top` and `logprob` describe the token that comes next; what they leave of the
# probability is the tail's mass.
ROW = np.dtype([("token", "<i4"), ("role", "u1"), ("top", "<i4", TOP_K), ("logprob", "<f2", TOP_K)])
Sample = np.ndarray

USUAL_OPENING = 96  # A template puts up to so many tokens before the first prompt.

_LONGEST_JOINED = 2048
_PROBED = 64  # samples
_COUNTED = 1_000_000  # rows are enough to tell which tokens are common


class Role(IntEnum):
    """Says who wrote the next token."""

    GIVEN = 0  # the template or a prompt: no distribution is kept, and no loss is taken
    ASKED = 1  # the teacher, as the user
    ANSWER = 2  # the teacher, as itself; or a corpus, which it scored


class Samples(Sequence[Sample]):
    """`read` gives a sample by its number. Only the `lengths` are in memory."""

    def __init__(self, read: Callable[[int], Sample], numbers: np.ndarray, lengths: np.ndarray):
        self._read = read
        self._numbers = numbers
        self.lengths = lengths

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "Samples":
        if isinstance(samples, Samples):
            return samples
        return cls(
            samples.__getitem__, np.arange(len(samples)), np.array([*map(len, samples)], int)
        )

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, index: int) -> Sample: ...

    @overload
    def __getitem__(self, index: slice | np.ndarray) -> "Samples": ...

    def __getitem__(self, index: int | slice | np.ndarray) -> "Sample | Samples":
        if isinstance(index, slice | np.ndarray):
            return Samples(self._read, self._numbers[index], self.lengths[index])
        return self._read(int(self._numbers[index]))

    @property
    def rows(self) -> int:
        return int(self.lengths.sum())

    def mapped(self, change: Callable[[Sample], Sample], lengths: np.ndarray) -> "Samples":
        """The new `lengths` may be estimates."""
        return Samples(lambda number: change(self._read(number)), self._numbers, lengths)

    def spread(self, rows: int) -> "Samples":
        """Takes about so many rows, from all over the text."""
        count = min(max(round(len(self) * rows / max(self.rows, 1)), 1), len(self))
        return self[np.arange(count) * len(self) // max(count, 1)]


def row_type(features: int) -> np.dtype:
    """For a head, a row also has the teacher's hidden states, normalised, and their size's log."""
    states = ("features", "<f2", (features,)), ("log_size", "<f2")
    return np.dtype([*ROW.descr, *states]) if features else ROW


def with_features(sample: Sample, states: np.ndarray | None) -> Sample:
    """The last column of the `states` is their log size. None leaves it without any."""
    rows = np.empty(len(sample), ROW if states is None else row_type(states.shape[1] - 1))
    for name in ROW.names or ():
        rows[name] = sample[name]
    if states is not None:
        rows["features"], rows["log_size"] = states[:, :-1], states[:, -1]
    return rows


def states_of(sample: Sample) -> np.ndarray:
    return np.column_stack([sample["features"], sample["log_size"]])


def has_features(sample: Sample) -> bool:
    return sample.dtype != ROW


def written(samples: Iterable[Sample]) -> int:
    """Counts the tokens that have a distribution."""
    return sum(int(np.count_nonzero(sample["role"])) for sample in samples)


def opening_of(samples: Sequence[Sample]) -> np.ndarray:
    """Gives the template's tokens that samples start with. Those of a corpus have none."""
    lazy = Samples.of(samples)
    some = lazy[np.unique(np.linspace(0, len(lazy) - 1, _PROBED, dtype=int))]
    templated = [sample for sample in some if not sample["role"][0]] or some
    starts: list[Any] = [sample["token"][:-1] for sample in templated]
    return starts[0][: shared_prefix(starts)]


def opens_with(sample: Sample, opening: np.ndarray) -> bool:
    return np.array_equal(sample["token"][:-1][: len(opening)], opening)


def joined(samples: list[Sample], opening: np.ndarray, context: int) -> list[Sample]:
    """Joins samples into longer conversations, which fit the context and have one opening each.

    A deep cut that has met only short text falls apart in any longer context. `opening` is that of
    all the text, since a few samples may share a whole prompt.
    """
    sequences = samples[:1]
    for sample in samples[1:]:
        rest = sample[len(opening) * opens_with(sample, opening) :]
        if len(sequences[-1]) + len(rest) > min(context, _LONGEST_JOINED):
            sequences.append(sample)
        else:
            sequences[-1] = np.concatenate([sequences[-1], rest])
    return sequences


def first_tokens(samples: Iterable[Sample], tokens: int) -> list[Sample]:
    taken: list[Sample] = []
    for sample in samples:
        if (tokens := tokens - len(sample)) < 0 and taken:
            break
        taken.append(sample)
    return taken


def token_uses(samples: Sequence[Sample], vocab_size: int) -> np.ndarray:
    """Counts how often the teacher would write each token."""
    uses = np.zeros(vocab_size)
    for sample in Samples.of(samples).spread(_COUNTED):
        rows = sample[np.flatnonzero(sample["role"])]
        np.add.at(uses, rows["top"], np.exp(rows["logprob"], dtype=float))
    return uses
