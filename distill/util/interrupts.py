"""Python swallows a Ctrl-C that arrives while C code has called back into it."""

import _signal  # type: ignore[import-not-found]  # `signal` takes ten times as long.
import threading
from collections.abc import Callable
from signal import SIGINT

_held = threading.local()


class held_back:
    """Delivers Ctrl-C when the outermost block ends. Gives a way to ask whether one is waiting."""

    __slots__ = ("_handler", "_is_outermost")

    def __enter__(self) -> Callable[[], bool]:
        waiting: list[int] | None = getattr(_held, "waiting", None)
        self._is_outermost = waiting is None
        if waiting is None:
            waiting = self._hold()
        return lambda: bool(waiting)

    def __exit__(self, *_: object) -> None:
        if self._is_outermost:
            waiting, _held.waiting = _held.waiting, None
            if self._handler:
                _signal.signal(SIGINT, self._handler)
            if waiting:
                _signal.raise_signal(SIGINT)

    def _hold(self) -> list[int]:
        waiting: list[int] = []
        handler = _signal.getsignal(SIGINT)
        handles = callable(handler) and threading.current_thread() is threading.main_thread()
        self._handler = handler if handles else None
        if handles:
            _signal.signal(SIGINT, lambda number, _: waiting.append(number))
        _held.waiting = waiting
        return waiting
