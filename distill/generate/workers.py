"""Under torchrun, each worker writes conversations on its own copy of the teacher."""

from collections.abc import Callable

from distill.compute import distributed
from distill.compute.device import release_memory
from distill.generate.conversation import Script
from distill.generate.writer import Finished, Writer

_own: list[Writer] = []  # this worker's part of a `SharedWriter`


class SharedWriter(Writer):
    """The leader makes this. Each worker calls `make` for its own writer."""

    written = 0

    def __init__(self, make: Callable[[], Writer]) -> None:
        self._places, contexts, depends = zip(*distributed.run_on_all(_open, make), strict=True)
        self.name = f"{_own[0].name} in {distributed.world_size()} workers"
        self.at_once = sum(self._places)
        self.context = min(contexts)
        self.depends_on_batch = any(depends)
        self._live: list[set[int]] = [set() for _ in contexts]

    def step(self, new: list[Script]) -> Finished:
        shares: list[list[Script]] = [[] for _ in self._live]
        for script in new:
            worker = min(range(len(shares)), key=lambda n: len(self._live[n]) / self._places[n])
            shares[worker].append(script)
            self._live[worker].add(script.number)
        return self._merged(distributed.run_on_all(_step, shares))

    def stop(self) -> Finished:
        return self._merged(distributed.run_on_all(_stop))

    def close(self) -> None:
        distributed.run_on_all(_close)

    def _merged(self, results: list[tuple[Finished, int]]) -> Finished:
        finished = {number: sample for own, _ in results for number, sample in own.items()}
        self.written = sum(written for _, written in results)
        self._live = [live - finished.keys() for live in self._live]
        return finished


def _open(make: Callable[[], Writer]) -> list[tuple[int, int, bool]]:
    _own.append(writer := make())
    return distributed.all_gather((writer.at_once, writer.context, writer.depends_on_batch))


def _step(shares: list[list[Script]]) -> list[tuple[Finished, int]]:
    """Each takes some steps alone, since all must wait for one that has a prompt to read."""
    (writer,) = _own
    finished = writer.step(shares[distributed.rank()])
    for _ in range(writer.steps_alone - 1):
        finished |= writer.step([])
    return distributed.all_gather((finished, writer.written))


def _stop() -> list[tuple[Finished, int]]:
    return distributed.all_gather((_own[0].stop(), 0))


def _close() -> None:
    _own.clear()
    release_memory()
