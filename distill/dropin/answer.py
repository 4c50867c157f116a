"""Turns tokens into text that ends at a stop string, and never inside a character."""

import codecs
from collections import deque
from collections.abc import Callable, Iterator

_UNFINISHED = "\ufffd".encode()  # transformers' tokenizers spell a part of a character so.


class Answer:
    def __init__(self, spell: Callable[[list[int]], bytes], stops: list[str]) -> None:
        self.tokens: list[int] = []
        self.stopped = False
        self._spell = spell
        self._stops = [stop.encode() for stop in stops]
        self._bytes = b""
        self._sent = (0, 0)  # tokens, and bytes
        self._breaks: deque[tuple[int, int]] = deque()  # A piece may end at each of these.

    @property
    def text(self) -> str:
        return self._bytes.decode(errors="ignore")

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self._bytes = self._spell(self.tokens)
        if starts := [at for at in map(self._bytes.find, self._stops) if at >= 0]:
            self._bytes = self._bytes[: min(starts)]
            self.stopped = True
        elif _ends_whole(self._bytes):
            self._breaks.append((len(self.tokens), len(self._bytes)))

    def ready(self) -> Iterator[tuple[str, int]]:
        """Gives each new piece that can't be the start of a stop string, and its token count."""
        starts = (stop[:length] for stop in self._stops for length in range(1, len(stop)))
        held = max(map(len, filter(self._bytes.endswith, starts)), default=0)
        while self._breaks and self._breaks[0][1] <= len(self._bytes) - held:
            yield self._piece(self._breaks.popleft())

    def rest(self) -> Iterator[tuple[str, int]]:
        for end in (*self._breaks, (len(self.tokens), len(self._bytes))):
            if end[0] > self._sent[0]:
                yield self._piece(end)
            if end[1] >= len(self._bytes):
                return

    def _piece(self, end: tuple[int, int]) -> tuple[str, int]:
        tokens, start = self._sent
        self._sent = end
        return self._bytes[start : end[1]].decode(errors="ignore"), end[0] - tokens


def _ends_whole(data: bytes) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(data[-4:])
    return not (decoder.getstate()[0] or data.endswith(_UNFINISHED))
