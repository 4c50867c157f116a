"""Python swallows a Ctrl-C that arrives while C code has called back into it."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_held = threading.local()


@contextmanager
def held_back() -> Iterator[Callable[[], bool]]:
    """Delivers Ctrl-C when the outermost block ends. Yields a way to ask whether one is waiting."""
    if (outer := getattr(_held, "waiting", None)) is not None:  # A new handler costs 0.1 ms.
        yield lambda: bool(outer)
        return
    waiting: list[int] = []
    handler = signal.getsignal(signal.SIGINT)
    handles = callable(handler) and threading.current_thread() is threading.main_thread()
    if handles:
        signal.signal(signal.SIGINT, lambda number, _: waiting.append(number))
    try:
        _held.waiting = waiting
        yield lambda: bool(waiting)
    finally:
        _held.waiting = None
        if handles:
            signal.signal(signal.SIGINT, handler)
        if waiting:
            signal.raise_signal(signal.SIGINT)
