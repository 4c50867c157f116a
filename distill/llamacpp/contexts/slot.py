"""A slot holds one sequence of a context."""

import weakref
from collections.abc import Callable, Sequence

import llama_cpp
import numpy as np

from distill.llamacpp.contexts.batch import Row
from distill.llamacpp.contexts.branches import lay_out
from distill.llamacpp.contexts.context import Context
from distill.llamacpp.contexts.kept import States
from distill.llamacpp.contexts.layout import BATCH
from distill.llamacpp.contexts.passes import PLAIN, Feed, Kind, Output, Passes, alone
from distill.util.errors import DistillError
from distill.util.tokens import shared_prefix

ROWS_OF_LOGITS = 64  # are held at once, where each of many tokens needs its own


class Slot:
    """`tokens` mirrors what the cache holds of it."""

    def __init__(self, context: Context, number: int) -> None:
        self.context = context
        self.number = number
        self.model = context.model
        self.size = context.size
        self.vocab_size = context.model.vocab_size
        self.tokens: list[int] = []
        kept = context.layout.kept_states
        self.states = States(context.taps, self.size if kept is None else min(kept, self.size))
        # It is told a position, and which rows of the last pass stand from there on.
        self.watch: Callable[[int, slice], None] | None = None
        self._tree: list[Row] = []  # the last one fed, until it is settled
        self._first_row = 0  # of that tree, in its pass
        self._followed: list[int] = []  # rows of that pass

    @property
    def room(self) -> int:
        """Says how many tokens the next tree may have."""
        return min(self.size - len(self.tokens), self.context.capacity)

    def read(
        self,
        tokens: Sequence[int],
        outputs: int = 1,
        vectors: np.ndarray | None = None,
        kind: Kind = PLAIN,
        *,
        more: bool = False,
    ) -> Passes[Output]:
        """Appends them, with logits after the last `outputs`. With `more`, the text goes on."""
        self.check(tokens, outputs, kind)
        step = self.context.capacity
        if 0 < len(tokens) <= step:
            return (yield Feed(self, tokens, outputs, vectors, kind))
        last = Output(np.empty((0, self.vocab_size), np.float32), slice(0, 0))
        earlier = []
        for start in range(0, len(tokens), step):
            part = slice(start, end := min(start + step, len(tokens)))
            wanted = min(max(outputs - (len(tokens) - end), 0), end - start)
            own = None if vectors is None else vectors[part]
            last = yield Feed(self, tokens[part], wanted, own, kind)
            if wanted and end < len(tokens):
                earlier.append(last.logits.copy())
        return Output(np.concatenate([*earlier, last.logits]), last.rows) if earlier else last

    def feed(self, tokens: Sequence[int], outputs: int = 1) -> np.ndarray:
        """Reads them in passes of its own. The logits are valid until the context's next pass."""
        if outputs:
            self.context.ranking.keep(0)
        return alone(self.read(tokens, outputs)).logits

    def feed_for_states(self, tokens: Sequence[int]) -> None:
        """Appends them, so that each has every state that is watched."""
        needs_logits = self.context.taps.needs_logits
        step = ROWS_OF_LOGITS if needs_logits else BATCH
        for start in range(0, len(tokens), step):
            part = tokens[start : start + step]
            self.feed(part, len(part) * needs_logits)

    def tree(self, tokens: list[int], parents: list[int]) -> Feed:
        """Each row gets logits. The slot keeps the root, row 0, and the rows that you `follow`."""
        return Feed(self, tokens, len(tokens), parents=parents)

    def follow(self, row: int) -> None:
        """Keeps a child of the row that was last kept."""
        if self.watch:
            self.watch(len(self.tokens), slice(self._first_row + row, self._first_row + row + 1))
        self.tokens.append(self._tree[row][0])
        self._followed.append(self._first_row + row)

    def settle(self) -> None:
        """Drops what was not followed of the last tree."""
        tree = self._tree
        self._tree = []
        if not tree:
            return
        (_, start, sequences, _) = tree[0]
        end = len(self.tokens)
        self.states.keep(self._followed, start, is_plain=len(tree) == 1)
        if (winner := tree[self._followed[-1] - self._first_row][2][0]) != self.number:
            self._remove(start)
            llama_cpp.llama_memory_seq_cp(self.context.memory, winner, self.number, start, end)
        elif end - start < len(tree):
            self._remove(end)
        self.context.branches.trim(sequences[1:])

    def rewind(self, length: int) -> None:
        """Forgets all but the first `length` tokens."""
        self.settle()
        if length < len(self.tokens):
            self.context.branches.cut(self.number, length)
            self._remove(length)
            del self.tokens[length:]

    def resume_point(self, length: int) -> int:
        """Gives the most tokens, up to `length`, that it can rewind to without reading again."""
        return length

    def go_back(self, length: int) -> None:
        """Rewinds to `length` or, where that would mean reading again, further."""
        self.rewind(self.resume_point(length))

    def mark(self) -> None:
        """Makes it cheap to rewind to here, as it always is with full attention."""

    def copy(self, source: "Slot", length: int) -> None:
        """Takes the first tokens of another slot, and shares their cells if it can."""
        source.settle()
        self.rewind(0)
        if length:
            span = (-1, -1) if self.context.layout.apart else (0, length)
            llama_cpp.llama_memory_seq_cp(self.context.memory, source.number, self.number, *span)
        self.tokens = source.tokens[:length]
        self.states = source.states.copy()

    def hand_back(self) -> None:
        """Leaves no branch in a borrowed cache, as its owner expects."""
        self.settle()
        self.context.branches.cut(self.number, 0)

    def adopt(self, tokens: list[int]) -> None:
        """Takes over a borrowed cache, whose owner says that it starts with these."""
        self.hand_back()
        tokens = tokens[: llama_cpp.llama_memory_seq_pos_max(self.context.memory, self.number) + 1]
        if self.context.taps.layers:
            self.states.forget(shared_prefix([self.tokens, tokens]))
        self.tokens = tokens
        self._remove(len(tokens))

    def check(self, tokens: Sequence[int], outputs: int, kind: Kind = PLAIN) -> None:
        if len(self.tokens) + len(tokens) > self.size:
            raise ValueError(f"the context of {self.size} tokens is full")
        if not 0 <= outputs <= len(tokens):
            raise ValueError(f"{len(tokens)} tokens can't give {outputs} outputs")
        if kind.tokens and tokens and not 0 <= min(tokens) <= max(tokens) < self.vocab_size:
            raise ValueError("a token is outside the vocabulary")

    # The context calls these three around a pass.

    def lay_out(self, feed: Feed) -> list[Row]:
        start = len(self.tokens) if feed.position is None else feed.position
        if feed.position is None:
            self.check(feed.tokens, feed.outputs, feed.kind)
        if feed.parents is None:
            first = len(feed.tokens) - feed.outputs
            return [(t, start + i, (self.number,), i >= first) for i, t in enumerate(feed.tokens)]
        if feed.parents == list(range(-1, len(feed.tokens) - 1)):  # A chain needs no branches.
            own = (self.number,)
            self._tree = [(token, at, own, True) for at, token in enumerate(feed.tokens, start)]
            return self._tree
        leaves, positions = lay_out(feed.parents, start)
        ids = self.context.branches.lend(self.number, len(leaves[0]), start)
        rows = zip(feed.tokens, positions, leaves, strict=True)
        self._tree = [(token, at, [ids[leaf] for leaf in its], True) for token, at, its in rows]
        return self._tree

    def took(self, feed: Feed, rows: slice) -> None:
        if feed.parents is not None:
            self.context.unsettled.append(weakref.ref(self))
            self._first_row, self._followed = rows.start, []
            self.follow(0)
        elif feed.position is None:
            self.states.keep(range(rows.start, rows.stop), len(self.tokens))
            if self.watch:
                self.watch(len(self.tokens), rows)
            self.tokens += feed.tokens

    def undo(self) -> None:
        """Drops whatever a failed pass left in the cache."""
        self._tree = []
        self.context.branches.cut(self.number, 0)
        llama_cpp.llama_memory_seq_rm(self.context.memory, self.number, len(self.tokens), -1)

    def _remove(self, start: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self.context.memory, self.number, start, -1):
            raise DistillError(f"{self.model.name} can't take back tokens. Use another model.")
