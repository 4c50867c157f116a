"""Keeps a slot's hidden states until its draft has read them."""

from collections.abc import Sequence

import numpy as np

from distill.llamacpp.contexts.states import Taps


class States:
    """Has those from position `first` up to `end`, in a ring of `size`.

    Where they stay on a GPU, it has only the numbers of their rows in the last pass.
    """

    def __init__(self, taps: Taps, size: int) -> None:
        self.first = self.end = 0
        self.is_plain = False  # The last were those of a step that had no guesses.
        self._taps = taps
        self._size = size
        self._rings: dict[int, np.ndarray] = {}
        self._rows: Sequence[int] = ()

    @property
    def bytes(self) -> int:
        return sum(ring[: self.end].nbytes for ring in self._rings.values())

    def at(self, layers: Sequence[int], start: int, end: int) -> np.ndarray:
        """Gives [positions, layers x width]. A position that it does not have reads as zeros."""
        places = self._places(start, end)
        states = np.concatenate([self._ring(layer)[places] for layer in layers], 1)
        if start < self.first or end > self.end:
            positions = np.arange(start, end)
            states[(positions < self.first) | (positions >= self.end)] = 0
        return states

    def rows_at(self, start: int, end: int) -> np.ndarray:
        return np.array(self._rows[start - self.first : end - self.first])

    def keep(self, rows: Sequence[int], position: int, *, is_plain: bool = False) -> None:
        """These rows of the last pass, in rising order, stand from `position` on."""
        taps = self._taps
        if not (self._size and taps.layers):
            return
        end = position + len(rows)
        if taps.on_gpu:
            self.first, self.end, self._rows, self.is_plain = position, end, rows, is_plain
            return
        places, span = self._places(position, end), slice(rows[0], rows[-1] + 1)
        own = slice(None) if len(rows) == span.stop - span.start else np.subtract(rows, rows[0])
        for layer in taps.layers:
            self._ring(layer)[places] = taps.rows(layer, span)[own]
        first = self.first if self.first <= position <= self.end else position
        self.first, self.end = max(first, end - self._size), end

    def forget(self, start: int) -> None:
        self.first, self.end = min(self.first, start), min(self.end, start)

    def copy(self) -> "States":
        made = States(self._taps, self._size)
        if not self._taps.on_gpu:
            made.first, made.end = self.first, self.end
        for layer, ring in self._rings.items():
            made._ring(layer)[: self.end] = ring[: self.end]
        return made

    def _places(self, start: int, end: int) -> slice | np.ndarray:
        first = start % self._size
        if first + end - start <= self._size:
            return slice(first, first + end - start)
        return np.arange(start, end) % self._size

    def _ring(self, layer: int) -> np.ndarray:
        if layer not in self._rings:
            self._rings[layer] = np.zeros((self._size, self._taps.layers[layer]), np.float32)
        return self._rings[layer]
