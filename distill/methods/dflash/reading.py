"""Fills a block draft's cache from its target's states, on the GPU where both are."""

from bisect import bisect_left

from distill.llamacpp import Slot
from distill.llamacpp.contexts.draft import DraftSlot
from distill.llamacpp.contexts.layout import BATCH
from distill.llamacpp.contexts.passes import Kind, Passes
from distill.util.tokens import shared_prefix

_VECTORS = Kind(tokens=False)
_ROWS = Kind(tokens=False, vectors="row")


class Reading:
    """It passes over the states that are gone, as if the text had not had those tokens."""

    def __init__(self, head: DraftSlot, target: Slot, layers: list[int]) -> None:
        self.head = head
        self.target = target
        self._layers = layers
        self._text: list[int] = []  # It has read so far.
        self._held: list[int] = []  # the positions in that text whose states it has
        self._taps = target.context.taps
        if self._taps.on_gpu:
            self._taps.readers.add(self)

    def align(self, context: list[int], settled: int) -> None:
        start = min(settled, len(self._text))
        self._keep(start + shared_prefix([self._text[start:], context[start : len(self._text)]]))

    def unread(self, end: int) -> int:
        return end - max(len(self._text), min(self.target.states.first, end))

    def read(self, context: list[int], end: int) -> Passes[None]:
        """Reads up to `end`. If it is full, it starts again from a later place."""
        self._keep(end)
        states, size = self.target.states, self.head.slot.size
        first = end - self.unread(end)
        if len(self._held) + end - first >= size:
            self._keep(0)
            first = max(end - self.unread(end), end - size * 3 // 4)
        self._text += context[len(self._text) : first]
        on_gpu = self._taps.on_gpu
        last = min(end, states.end) if on_gpu else end
        for start in range(first, last, BATCH):
            span = start, min(start + BATCH, last)
            own = states.rows_at(*span) if on_gpu else states.at(self._layers, *span)
            yield from self.head.padded(
                [0] * len(own), own, _ROWS if on_gpu else _VECTORS, wanted=False
            )
            self._text += context[slice(*span)]
            self._held += range(*span)

    def catch_up(self) -> Passes[None]:
        """A plain step's state is let go: a draft that is switched off must cost nothing."""
        states, text = self.target.states, self.target.tokens
        end = min(states.end, len(text))
        span = slice(states.first, end)
        if not states.is_plain and text[span] != self._text[span]:
            self.align(text, 0)
            yield from self.read(text, end)
        states.first = states.end

    def _keep(self, length: int) -> None:
        del self._text[length:]
        del self._held[bisect_left(self._held, length) :]
        self.head.slot.rewind(len(self._held))
