"""Reads the text in batches, in an order that depends only on the seed.

The order is worked out from the samples' lengths alone. So it can start at any batch at once, each
worker reads only its own, and memory does not grow with the text.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count, islice, pairwise

import numpy as np

from distill.compute import distributed
from distill.formats.samples import Sample, Samples, joined

_AHEAD = 2  # steps


@dataclass(frozen=True)
class Step:
    """Holds this worker's share of a step."""

    # Each batch has its number among all. FSDP needs every worker in every pass, so one that has
    # no batch left gets a repeat with no number, which must take no loss.
    batches: list[tuple[int | None, list[Sample]]]
    tokens: int  # of all workers


class Stream:
    """Every other batch is joined into long conversations, each with one `opening` of the template.

    With `ahead`, a thread reads while the device trains. On a CPU they would share the cores.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        opening: np.ndarray,
        context: int,
        seed: int,
        *,
        ahead: bool = False,
    ) -> None:
        self._opening = opening
        self._samples = Samples.of(samples)
        self.rows = self._samples.rows
        self._context = context
        self._seed = seed
        self._ahead = ahead

    def steps(self, tokens: int, accumulate: int = 1, first: int = 0) -> Iterator[Step]:
        """A step has `accumulate` batches of about so many `tokens`. It starts at step `first`."""
        batches = enumerate(self._endless(tokens, first * accumulate), first * accumulate)
        steps = (list(islice(batches, accumulate)) for _ in count())
        if not self._ahead:
            yield from map(self._read, steps)
        with ThreadPoolExecutor(1, "reader") as reader:
            coming = deque(reader.submit(self._read, step) for step in islice(steps, _AHEAD))
            for step in steps:
                coming.append(reader.submit(self._read, step))
                yield coming.popleft().result()

    def _joined(self, number: int, batch: Samples) -> list[Sample]:
        samples = list(batch)
        return joined(samples, self._opening, self._context) if number % 2 else samples

    def _endless(self, tokens: int, first: int) -> Iterator[Samples]:
        lengths = self._samples.lengths
        bounds = _bounds(np.sort(lengths), tokens)
        start, skipped = divmod(first, len(bounds) - 1)
        for epoch in count(start):
            rng = np.random.default_rng([self._seed, epoch])
            order = rng.permutation(len(lengths))
            order = order[lengths[order].argsort(stable=True)]
            for group in rng.permutation(len(bounds) - 1)[skipped * (epoch == start) :]:
                yield self._samples[order[bounds[group] : bounds[group + 1]]]

    def _read(self, batches: list[tuple[int, Samples]]) -> Step:
        workers = distributed.world_size()
        own: list[tuple[int | None, list[Sample]]] = []
        for turn in range(distributed.rank(), -(-len(batches) // workers) * workers, workers):
            number, lazy = batches[turn % len(batches)]
            own.append((number if turn < len(batches) else None, self._joined(number, lazy)))
        return Step(own, sum(lazy.rows for _, lazy in batches))


def grouped(samples: Sequence[Sample], tokens: int) -> list[list[Sample]]:
    """Makes groups of about `tokens`, each of like lengths."""
    ordered = sorted(samples, key=len)
    bounds = _bounds(np.array([*map(len, ordered)]), tokens)
    return [ordered[start:end] for start, end in pairwise(bounds)]


def _bounds(lengths: np.ndarray, tokens: int) -> np.ndarray:
    groups = (lengths.cumsum() - lengths // 2) // tokens
    return np.array([0, *np.flatnonzero(np.diff(groups)) + 1, len(lengths)])
