"""Work on one sequence is a generator, which yields each pass that it needs and is sent the result.

So it is written for one sequence, and `together` runs many in shared batches.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar

import numpy as np

from distill.util.errors import CacheFull

if TYPE_CHECKING:
    from distill.llamacpp.contexts.slot import Slot


class Kind(NamedTuple):
    """Only feeds of one kind can share a pass."""

    tokens: bool = True  # Otherwise the rows have only vectors.
    # llama.cpp takes any vectors for these. A "row" is the number of one in the target's last pass.
    vectors: Literal["token", "state", "row"] = "token"
    encodes: bool = False  # It is an encoder's pass, which leaves nothing in the cache.
    head: int = 0  # which of several multi-token heads runs
    block: int = 0  # The model takes its batch apart in blocks of this many rows.


PLAIN = Kind()


@dataclass(slots=True)
class Feed:
    """Holds one slot's rows of a pass. The last `outputs` of them get logits."""

    slot: "Slot"
    tokens: Sequence[int]
    outputs: int = 1
    vectors: np.ndarray | None = None  # one for each row
    kind: Kind = PLAIN
    parents: list[int] | None = None  # They make the rows a tree, which stays until it is settled.
    position: int | None = None  # The rows start here, and the slot does not keep them.

    def joins(self, other: "Feed") -> bool:
        alike = self.kind == other.kind and bool(self.outputs) == bool(other.outputs)
        return alike and self.slot.context is other.slot.context


@dataclass(slots=True)
class Output:
    """Holds what a feed gave. It is valid until its context's next pass."""

    logits: np.ndarray
    rows: slice  # of the pass
    candidates: np.ndarray | None = None  # If a GPU ranked them, each logit's token.

    def part(self, which: slice, rows: slice) -> "Output":
        """Keeps `which` logits, and says that they came from these `rows`."""
        candidates = None if self.candidates is None else self.candidates[which]
        return Output(self.logits[which], rows, candidates)

    def spread(self, vocab_size: int) -> np.ndarray:
        """Gives up to so many logits in each row, by token. Those left out are minus infinity."""
        if self.candidates is None:
            return self.logits[:, :vocab_size]
        whole = np.full((len(self.logits), vocab_size + 1), -np.inf, np.float32)
        np.put_along_axis(whole, self.candidates.clip(max=vocab_size), self.logits, 1)
        return whole[:, :vocab_size]


T = TypeVar("T")
Passes = Generator[Feed, Output, T]


def together(work: Sequence[Passes[T]]) -> list[T]:
    """Runs each to its end, and gives their results. Feeds that are alike share a pass."""
    if len(work) == 1:
        return [alone(work[0])]
    results: dict[int, T] = {}
    waiting: dict[int, Feed] = {}

    def resume(number: int, given: Output | CacheFull | None) -> None:
        passes = work[number]
        waiting.pop(number, None)
        try:
            failed = isinstance(given, CacheFull)
            waiting[number] = passes.throw(given) if failed else passes.send(given)  # type: ignore[arg-type]
        except StopIteration as done:
            results[number] = done.value

    for number in range(len(work)):
        resume(number, None)
    while waiting:
        first = next(iter(waiting.values()))
        context = first.slot.context
        group = {}
        room = context.capacity
        for number, feed in waiting.items():
            if feed is first or (feed.joins(first) and len(feed.tokens) <= room):
                group[number] = feed
                room -= len(feed.tokens)
        try:
            outputs: Sequence[Output | CacheFull] = context.run(list(group.values()))
        except CacheFull as error:
            outputs = [error] * len(group)
        for number, output in zip(group, outputs, strict=True):
            resume(number, output)
    return [results[number] for number in range(len(work))]


def alone(passes: Passes[T]) -> T:
    try:
        feed = next(passes)
        while True:
            try:
                (output,) = feed.slot.context.run([feed])
            except CacheFull as error:
                feed = passes.throw(error)
            else:
                feed = passes.send(output)
    except StopIteration as done:
        return done.value


def ready(result: T) -> Passes[T]:
    """Gives a result that needs no pass."""
    yield from ()
    return result
