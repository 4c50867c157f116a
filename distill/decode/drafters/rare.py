"""A trimmed output head also scores the rare tokens of its context, since a draft copies them."""

from collections.abc import Callable, Sequence

import numpy as np

_MOST = 1024


class RareTokens:
    """Serves one slot. `rows_of` gives the output rows of tokens that are not `common`."""

    def __init__(
        self, common: np.ndarray, width: int, rows_of: Callable[[list[int]], np.ndarray]
    ) -> None:
        self._common = set(common.tolist())
        self._rows_of = rows_of
        self._first: dict[int, int] = {}  # where each first stands
        self._tokens = np.empty(_MOST, np.intp)
        self._rows = np.empty((_MOST, width), np.float32)

    def note(self, tokens: Sequence[int], start: int) -> None:
        """The context has these tokens from `start` on."""
        first = self._first
        while first and next(reversed(first.values())) >= start:  # These were taken back.
            first.popitem()
        before = len(first)
        for position, token in enumerate(tokens, start):
            if token not in self._common and len(first) < _MOST:
                first.setdefault(token, position)
        if (after := len(first)) > before:
            self._tokens[before:after] = new = list(first)[before:]
            self._rows[before:after] = self._rows_of(new)

    def score(self, hidden: np.ndarray, position: int, logits: np.ndarray) -> None:
        """Writes the logits of those that stand at or before the `position`."""
        count = len(self._first)
        for at in reversed(self._first.values()):
            if at <= position:
                break
            count -= 1
        # einsum, because BLAS would wake threads that then spin against llama.cpp's.
        logits[self._tokens[:count]] = np.einsum("ij,j", self._rows[:count], hidden)
