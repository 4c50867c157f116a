"""This module compares sequences of tokens."""

from collections.abc import Hashable, Sequence


def shared_prefix(sequences: Sequence[Sequence[Hashable]]) -> int:
    """Counts the tokens at the start that are the same in all."""
    columns = enumerate(zip(*sequences, strict=False))
    return next((i for i, column in columns if len(set(column)) > 1), min(map(len, sequences)))
