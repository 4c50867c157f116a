"""This module compares sequences of tokens."""

from collections.abc import Hashable, Sequence


def shared_prefix(sequences: Sequence[Sequence[Hashable]]) -> int:
    """Counts the tokens at the start that are the same in all."""
    for count, column in enumerate(zip(*sequences, strict=False)):
        if column.count(column[0]) < len(column):
            return count
    return min(map(len, sequences))
