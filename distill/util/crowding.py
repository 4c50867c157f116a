"""Uses fewer threads while other programs have some of our cores.

llama.cpp's threads spin at a barrier after every node. If one of them has to wait for a core, all
wait with it, hundreds of times in a pass.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import floor, inf
from time import monotonic, process_time
from typing import NamedTuple

import psutil

_WINDOW = 0.2  # seconds
_SLACK = 0.3  # of a core


class Clocks(NamedTuple):
    wall: float
    ours: float  # this process's time on all cores


def _clocks() -> Clocks:
    return Clocks(monotonic(), process_time())


def _load() -> tuple[int, float]:
    """Counts the CPUs that we may use, and their busy seconds. A niced program gives way to us."""
    cpus = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        cpus = [times for number, times in enumerate(cpus) if number in allowed] or cpus
    return len(cpus), sum(times.user + times.system for times in cpus)


class Crowding:
    """The limit falls only if our threads did wait for cores, since we may outrank the others."""

    def __init__(
        self,
        clocks: Callable[[], Clocks] = _clocks,
        load: Callable[[], tuple[int, float]] = _load,
    ) -> None:
        self._clocks, self._load = clocks, load
        self._since, self._busy = clocks(), load()[1]
        self._working = self._waiting = 0.0  # seconds of passes, and of their threads
        self._limit = inf

    @contextmanager
    def threads(self, wanted: int) -> Iterator[int]:
        """Yields how many to use for one pass."""
        count, began = int(min(wanted, self._limit)), self._clocks()
        yield count
        now = self._clocks()
        self._working += now.wall - began.wall
        self._waiting += count * (now.wall - began.wall) - (now.ours - began.ours)
        if now.wall - self._since.wall > _WINDOW:
            self._review(now)

    def _review(self, now: Clocks) -> None:
        cpus, busy = self._load()
        others = (busy - self._busy - (now.ours - self._since.ours)) / (now.wall - self._since.wall)
        room = max(floor(cpus - others + _SLACK), 1) if others > _SLACK else inf
        if room > self._limit or self._waiting > _SLACK * self._working:
            self._limit = room
        self._since, self._busy = now, busy
        self._working = self._waiting = 0.0


CROWDING = Crowding()
