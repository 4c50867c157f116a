"""Drafts with an EAGLE-3 or multi-token head, which goes on from the target's hidden states."""

import numpy as np

from distill.decode.drafters import guess_from
from distill.decode.sampling import Guess, Sampler
from distill.llamacpp.head import PairContext
from distill.util.tokens import shared_prefix

_CHUNK = 128  # positions read at once; llama.cpp makes a row of logits for each, wanted or not
_FEW = 16  # After more positions, only the last is asked for logits.


class PairDrafter:
    """Pair p is token p + 1 with the target's state at p, and gives a guess at token p + 2.

    Where the target has not been yet, the head's own last state stands in for the target's.
    The target must hold a prefix of every context given.
    """

    def __init__(self, head: PairContext) -> None:
        self._head = head
        self._target = head.target
        self._first = head.first_pair  # pair that it holds
        self._text: list[int] = []  # the context, as far as its pairs have the target's states
        self._state: np.ndarray | None = None

    def align(self, context: list[int], settled: int) -> None:
        start = min(settled, len(self._text))
        same = shared_prefix([self._text[start:], context[start : len(self._text)]])
        self._keep(start + same - 1)

    def backlog(self, context: list[int]) -> int:
        return min(max(len(context) - 1 - self._end, 1), self._head.size)

    def skip_to_last(self, context: list[int], last: int) -> None:
        if self.backlog(context) > 2 * last:
            self._restart(context, self._known(context) - last)

    def read(self, context: list[int]) -> None:
        self._make_room(context)
        self._ground(context, self._known(context), wanted=False)

    def guess(self, context: list[int], sampler: Sampler) -> Guess | None:
        self._make_room(context)
        if (known := self._known(context)) <= self._first:
            return None
        if self._state is None or self._end >= len(context) - 1:
            self._keep(known - 1)
        if self._end < known:
            if known - self._end > _FEW:
                self._ground(context, known - 1, wanted=False)
            logits = self._ground(context, known, wanted=True)
            self._state = self._head.last_state()
        while self._end < len(context) - 1:
            assert self._state is not None
            logits = self._head.feed_guess(self._next(context, 1)[0], self._state)
            self._state = self._head.last_state()
        return guess_from(logits[-1, : self._target.vocab_size], self._head.candidates, sampler)

    def distributions(self, context: list[int], rows: int, sampler: Sampler) -> np.ndarray:
        probs = np.zeros((rows, self._target.vocab_size), np.float32)
        self._make_room(context)
        start = max(len(context) - 1 - rows, self._first)
        self._keep(start)
        self._ground(context, start, wanted=False)
        for end in range(start, len(context) - 1, _CHUNK):
            logits = self._ground(context, min(end + _CHUNK, len(context) - 1), wanted=True)
            logits = logits[:, : probs.shape[1]]
            row = rows - (len(context) - 1 - end)
            probs[row : row + len(logits), : logits.shape[1]] = sampler.probs(logits)
        return probs

    @property
    def _end(self) -> int:
        return self._first + len(self._head.tokens[0])

    def _known(self, context: list[int]) -> int:
        return min(len(self._target.tokens[0]), len(context) - 1)

    def _next(self, context: list[int], count: int) -> list[int]:
        tokens = context[self._end + 1 : self._end + 1 + count]
        return [token if 0 <= token < self._head.vocab_size else 0 for token in tokens]

    def _ground(self, context: list[int], end: int, *, wanted: bool) -> np.ndarray:
        """Reads pairs up to `end` with the target's states. Gives the last chunk's logits."""
        logits = np.empty((0, 0))
        for start in range(self._end, end, _CHUNK):
            states = self._head.target_states(start, min(start + _CHUNK, end))
            logits = self._head.feed_pairs(self._next(context, len(states)), states, wanted=wanted)
            self._text += context[len(self._text) : self._end + 1]
            self._state = None
        return logits

    def _keep(self, pairs: int) -> None:
        """Keeps at most this many pairs, and none that rests on the head's own state."""
        pairs = min(pairs, len(self._text) - 1)
        self._state = None
        if pairs <= self._first:
            self._restart([], self._first if pairs == self._first else self._head.first_pair)
        else:
            self._head.rewind(pairs - self._first)
            del self._text[pairs + 1 :]

    def _make_room(self, context: list[int]) -> None:
        if len(context) - 1 - self._first > self._head.size:
            self._restart(context, len(context) - self._head.size * 3 // 4)

    def _restart(self, context: list[int], first: int) -> None:
        self._head.rewind(0)
        self._first = max(first, self._head.first_pair)
        self._state = None
        skips = self._first > self._head.first_pair
        self._text = (context or self._text)[: self._first + 1 if skips else 0]
