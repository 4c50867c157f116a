"""Turns tokens into text that ends at a stop string, and never inside a character."""

import codecs
from collections import deque
from collections.abc import Callable, Iterable, Iterator


class Answer:
    def __init__(
        self, stops: Iterable[str], cut: Callable[[bytearray], int | None] | None = None
    ) -> None:
        self._cut = cut
        self.stopped = False
        self._stops = [stop.encode() for stop in stops]
        self._count = 0  # tokens
        self._bytes = bytearray()
        self._sent = (0, 0)  # tokens, and bytes
        self._breaks: deque[tuple[int, int]] = deque()  # A piece may end at each of these.

    def add(self, token: bytes) -> None:
        self._count += 1
        self._bytes += token
        starts = [self._bytes.find(stop, self._sent[1]) for stop in self._stops]
        if self._cut and (end := self._cut(self._bytes)) is not None:
            starts.append(max(end, self._sent[1]))
        if found := [at for at in starts if at >= 0]:
            del self._bytes[min(found) :]
            self.stopped = True
        elif _ends_whole(self._bytes):
            self._breaks.append((self._count, len(self._bytes)))

    def ready(self) -> Iterator[tuple[str, int]]:
        """Gives each new piece that can't be the start of a stop string, and its token count."""
        unsent = self._bytes[self._sent[1] :]
        stops = [stop for stop in self._stops if stop[:1] in unsent]
        starts = [stop[:n] for stop in stops for n in range(1, min(len(stop), len(unsent) + 1))]
        held = max(map(len, filter(unsent.endswith, starts)), default=0) if starts else 0
        while self._breaks and self._breaks[0][1] <= len(self._bytes) - held:
            yield self._piece(self._breaks.popleft())

    def rest(self) -> Iterator[tuple[str, int]]:
        for end in (*self._breaks, (self._count, len(self._bytes))):
            if end[0] > self._sent[0]:
                yield self._piece(end)
            if end[1] >= len(self._bytes):
                return

    def _piece(self, end: tuple[int, int]) -> tuple[str, int]:
        tokens, start = self._sent
        self._sent = end
        return self._bytes[start : end[1]].decode(errors="ignore"), end[0] - tokens


def _ends_whole(data: bytearray) -> bool:
    if data[-1:].isascii():
        return True
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(data[-4:])
    return not decoder.getstate()[0]
