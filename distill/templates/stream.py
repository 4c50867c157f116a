"""Lets a parser be written as if its text were whole, while that is still being written.

A parser is a generator, which yields whenever it needs more. So no text is read twice.
"""

import math
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]


class Stream:
    def __init__(self, text: str = "") -> None:
        self.unread = text
        self.has_ended = False

    def more(self) -> Reading[None]:
        """Waits for more text. If none will come, it raises EOFError."""
        if self.has_ended:
            raise EOFError
        yield

    def take(self, count: int) -> str:
        taken, self.unread = self.unread[:count], self.unread[count:]
        return taken

    def peek(self, options: Collection[str]) -> Reading[str | None]:
        """Gives the longest of them that comes next, once that is certain."""
        while not self.has_ended and self.may_become(options):
            yield
        return max(filter(self.unread.startswith, options), key=len, default=None)

    def may_become(self, options: Collection[str]) -> bool:
        return any(len(self.unread) < len(o) and o.startswith(self.unread) for o in options)

    def skip(self, count: int) -> Reading[str]:
        while len(self.unread) < count:
            yield from self.more()
        return self.take(count)

    def spaces(self) -> Reading[str]:
        """Takes the white space that comes next."""
        taken = ""
        while not (self.has_ended or self.unread.strip()):
            taken += self.take(len(self.unread))
            yield
        return taken + self.take(len(self.unread) - len(self.unread.lstrip()))

    def until(self, markers: Collection[str], emit: Emit) -> Reading[bool]:
        """Emits the text before the first marker, or to the end. Says whether there is a marker."""
        while True:
            found = [at for at in map(self.unread.find, markers) if at >= 0]
            starts = (marker[:length] for marker in markers for length in range(1, len(marker)))
            held = max(map(len, filter(self.unread.endswith, starts)), default=0)
            certain = len(self.unread) - held * (not self.has_ended)
            first = min(found, default=math.inf)  # It may lie inside the start of a longer one.
            emit(self.take(int(min(first, certain))))
            if first <= certain or self.has_ended:
                return bool(found)
            yield

    def text_until(self, marker: str) -> Reading[str]:
        """Takes the marker too."""
        parts: list[str] = []
        if not (yield from self.until([marker], parts.append)):
            raise EOFError
        self.take(len(marker))
        return "".join(parts)
