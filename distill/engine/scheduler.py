"""Decides who waits, who runs and who gives way. It knows nothing of models."""

from collections import deque
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

_HEADROOM = 256  # cells


class Sized(Protocol):
    @property
    def length(self) -> int:
        """Counts the cells that it needs for its next step."""


Job = TypeVar("Job", bound=Sized)


class Scheduler(Generic[Job]):
    """Jobs start in the order that they came. The oldest never gives way, so each one ends."""

    def __init__(self, slots: int, cells: int) -> None:
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self._slots = slots
        self._cells = cells
        # A job starts only if all can then grow for a while, or it would soon give way again.
        self._headroom = min(_HEADROOM, cells // (8 * slots))

    @property
    def spare(self) -> int:
        """Counts the cells that no running job needs."""
        return self._cells - sum(job.length for job in self.running)

    def admit(self, defers: Callable[[Job], bool]) -> Job | None:
        """Starts the next job, if it fits. One that `defers` lets those behind it go first."""
        if len(self.running) == self._slots:
            return None
        job = next((job for job in self.waiting if not defers(job)), None)
        growth = self._headroom * (len(self.running) + 1)
        if job is None or (self.running and job.length + growth > self.spare):
            return None
        self.waiting.remove(job)
        self.running.append(job)
        return job

    def give_way(self) -> list[Job]:
        """Sends the newest back to wait, until the rest fit."""
        suspended = []
        while self.spare < 0 and len(self.running) > 1:
            suspended.append(self.running.pop())
        self.waiting.extendleft(suspended)
        return suspended

    def remove(self, job: Job) -> bool:
        """Says whether it was here."""
        for jobs in (self.running, self.waiting):
            if job in jobs:
                jobs.remove(job)
                return True
        return False
