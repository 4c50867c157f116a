"""Drafts with an EAGLE-3 or multi-token head, which goes on from the target's hidden states."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from distill.decode.drafters import Drafter, guess_from
from distill.decode.sampling import Guess, Sampler
from distill.llamacpp import Slot
from distill.llamacpp.contexts.draft import DraftSlot
from distill.llamacpp.contexts.passes import Output, Passes, alone
from distill.util.tokens import shared_prefix

_CHUNK = 128  # positions read at once; llama.cpp makes a row of logits for each, wanted or not
_FEW = 16  # After more positions, only the last is asked for logits.


class PairDrafter(Drafter):
    """Pair p is token p + 1 with the target's state at p, and gives a guess at token p + 2.

    Where the target has not been yet, the head's own last state stands in for the target's.
    The target must hold a prefix of every context given.
    """

    first_pair = 0

    def __init__(self, head: DraftSlot, target: Slot) -> None:
        self.head = head
        self.target = target
        self._slot = head.slot
        self._first = self.first_pair  # pair that it holds
        self._text: list[int] = []  # the context, as far as its pairs have the target's states
        self._state: np.ndarray | None = None

    @abstractmethod
    def target_states(self, start: int, end: int) -> Passes[np.ndarray]:
        """Gives up to a batch of the target's states, in the form of the head's own."""

    def feed_pairs(self, tokens: Sequence[int], states: np.ndarray, wanted: int) -> Passes[Output]:
        """The last rows are `wanted`. llama.cpp gives logits for every row or for none."""
        return self.head.read(tokens, len(tokens) * bool(wanted), states)

    def feed_guess(self, token: int, state: np.ndarray) -> Passes[Output]:
        """Feeds a pair that rests on the head's own last state."""
        return self.feed_pairs([token], state, 1)

    def align(self, context: list[int], settled: int) -> None:
        start = min(settled, len(self._text))
        same = shared_prefix([self._text[start:], context[start : len(self._text)]])
        self._keep(start + same - 1)

    def backlog(self, context: list[int]) -> int:
        return min(max(len(context) - 1 - self._end, 1), self._slot.size)

    def skip_to_last(self, context: list[int], last: int) -> None:
        if self.backlog(context) > 2 * last:
            self._restart(context, self._known(context) - last)

    def read(self, context: list[int]) -> Passes[None]:
        self._make_room(context)
        yield from self._ground(context, self._known(context), wanted=0)

    def guess(self, context: list[int], sampler: Sampler) -> Passes[Guess | None]:
        self._make_room(context)
        if (known := self._known(context)) <= self._first:
            return None
        if self._state is None or self._end >= len(context) - 1:
            self._keep(known - 1)
        if self._end < known:
            if known - self._end > _FEW:
                yield from self._ground(context, known - 1, wanted=0)
            output = yield from self._ground(context, known, wanted=1)
            self._state = self.head.own_states(output)[-1:]
        while self._end < len(context) - 1:
            assert self._state is not None
            output = yield from self.feed_guess(self._next(context, 1)[0], self._state)
            self._state = self.head.own_states(output)[-1:]
        return guess_from(output, self.target.vocab_size, sampler)

    def distributions(self, context: list[int], rows: int, sampler: Sampler) -> np.ndarray:
        probs = np.zeros((rows, self.target.vocab_size), np.float32)
        self._make_room(context)
        start = max(len(context) - 1 - rows, self._first)
        self._keep(start)
        alone(self._ground(context, start, wanted=0))
        for end in range(start, len(context) - 1, _CHUNK):
            output = alone(
                self._ground(context, min(end + _CHUNK, len(context) - 1), wanted=_CHUNK)
            )
            logits = output.spread(probs.shape[1])
            row = rows - (len(context) - 1 - end)
            probs[row : row + len(logits), : logits.shape[1]] = sampler.probs(logits)
        return probs

    @property
    def _end(self) -> int:
        return self._first + len(self._slot.tokens)

    def _known(self, context: list[int]) -> int:
        return min(len(self.target.tokens), len(context) - 1)

    def _next(self, context: list[int], count: int) -> list[int]:
        tokens = context[self._end + 1 : self._end + 1 + count]
        return [token if 0 <= token < self.head.vocab_size else 0 for token in tokens]

    def _ground(self, context: list[int], end: int, *, wanted: int) -> Passes[Output]:
        """Reads pairs up to `end` with the target's states. Gives the last chunk's output."""
        output = Output(np.empty((0, 0)), slice(0, 0))
        for start in range(self._end, end, _CHUNK):
            states = yield from self.target_states(start, min(start + _CHUNK, end))
            tokens = self._next(context, len(states))
            output = yield from self.feed_pairs(tokens, states, min(wanted, len(tokens)))
            self._text += context[len(self._text) : self._end + 1]
            self._state = None
        return output

    def _keep(self, pairs: int) -> None:
        """Keeps at most this many pairs, and none that rests on the head's own state."""
        pairs = min(pairs, len(self._text) - 1)
        self._state = None
        if pairs <= self._first:
            self._restart([], self._first if pairs == self._first else self.first_pair)
        else:
            self._slot.rewind(pairs - self._first)
            del self._text[pairs + 1 :]

    def _make_room(self, context: list[int]) -> None:
        """It starts later if it is full, or if the states that it lacks are gone."""
        if self._end + _FEW < (oldest := min(self.target.states.first, self._known(context))):
            self._restart(context, oldest)
        if len(context) - 1 - self._first > self._slot.size:
            self._restart(context, len(context) - self._slot.size * 3 // 4)

    def _restart(self, context: list[int], first: int) -> None:
        self._slot.rewind(0)
        self._first = max(first, self.first_pair)
        self._state = None
        skips = self._first > self.first_pair
        self._text = (context or self._text)[: self._first + 1 if skips else 0]
