"""Keeps a writer full, and gives its samples in the order of their scripts.

With an allowance of tokens, the text is the fewest scripts that reach it, each written to its end.
So it does not matter where a run was resumed. With one of time, all end when that does.
"""

from collections.abc import Callable, Iterator
from math import ceil, inf
from time import monotonic

from distill.formats.samples import Sample, written
from distill.generate.conversation import Script
from distill.generate.writer import Finished, Writer
from distill.util.budget import Allowance
from distill.util.errors import DistillError
from distill.util.progress import Advance
from distill.util.units import show_count

_LEAST = 840  # tokens. However small the allowance, there must be answers to hold out and train on.
_FEWEST = 6  # conversations start before the rate is known
_WORTH_STARTING = 96  # tokens. Near the end of the time, a conversation must get so far.
_AHEAD = 8  # times a writer's places. Those that wait behind a long conversation take memory.
_ROUND = 4  # times a writer's places
_MOST_EMPTY = 64  # scripts in a row


class Stream:
    """It starts at script `taken`, in a cache that has so many `tokens` already.

    A conversation is expected to add a `typical` number to them.
    """

    def __init__(
        self,
        writer: Writer,
        script: Callable[[int], Script],
        typical: int,
        allowance: Allowance,
        taken: int = 0,
        tokens: int = 0,
        advance: Advance = lambda done, detail: None,
    ) -> None:
        self.taken = self._started = taken
        self._writer = writer
        self._script = script
        self._typical = typical
        self._allowance = allowance
        self._advance = advance
        self._goal = inf if allowance.tokens is None else max(allowance.tokens, _LEAST)
        # Tokens: at the start, in the samples that were given, and in all that have finished.
        self._before = self._given = self._ended = tokens
        self._finished: Finished = {}
        self._unusable: set[int] = set()
        self._empty = 0
        self._began = monotonic()

    @property
    def rate(self) -> float:
        return (self._given - self._before) / (monotonic() - self._began)

    def __iter__(self) -> Iterator[list[Sample]]:
        """Each group ends at a script from which another stream would go on to the same text."""
        writer = self._writer
        while not self._is_spent:
            if writer.depends_on_batch and self._allowance.tokens:
                steps = self._steps(self.taken + _ROUND * writer.at_once)
                yield [sample for samples in steps for sample in samples]
            else:
                yield from self._steps(inf)
            self._collect(writer.stop())
            yield self._in_order()

    def _steps(self, end: float) -> Iterator[list[Sample]]:
        """Writes the scripts before `end`."""
        while self.taken < end and not self._is_spent:
            new = []
            limit = min(end, self.taken + _AHEAD * self._writer.at_once)
            for _ in range(min(self._wanted, self._writer.at_once) - self._under_way):
                if self._started < limit:
                    new.append(script := self._script(self._started))
                    self._unusable |= set() if script.parts else {script.number}
                    self._started += 1
            self._collect(self._writer.step(new))
            yield self._in_order()
            self._advance(self._allowance.used(self._total), f"{show_count(self._total)} tokens")

    @property
    def _under_way(self) -> int:
        return self._started - self.taken - len(self._finished)

    @property
    def _total(self) -> int:
        return self._ended + self._writer.written

    @property
    def _is_spent(self) -> bool:
        if self._allowance.tokens is not None:
            return self._given >= self._goal
        return self._total >= _LEAST and self._allowance.used(self._total) >= 1

    @property
    def _wanted(self) -> int:
        """Says how many conversations the rest of the allowance has room for."""
        allowance, total = self._allowance, self._total
        if allowance.tokens is not None:
            return ceil((self._goal - total) / self._typical)
        rate = (total - self._before) / (monotonic() - self._began + 1e-9)
        left = rate * (allowance.seconds - allowance.elapsed)
        left = min(left, (allowance.most_tokens or inf) - total)
        return max(int(left / _WORTH_STARTING), _FEWEST)

    def _collect(self, finished: Finished) -> None:
        self._finished |= finished
        self._ended += written(finished.values())

    def _in_order(self) -> list[Sample]:
        samples = []
        while self.taken in self._finished and self._given < self._goal:
            if len(sample := self._finished.pop(self.taken)):
                samples.append(sample)
                self._given += written([sample])
                self._empty = 0
            elif self.taken in self._unusable:
                self._unusable.remove(self.taken)
            elif not self._is_spent:
                self._empty += 1
            self.taken += 1
        if self._empty >= _MOST_EMPTY:
            raise self._writer.fault or DistillError(
                f"the teacher's context of {self._writer.context} tokens leaves no room for an "
                "answer. Use a teacher with a longer one."
            )
        return samples
