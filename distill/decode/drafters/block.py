"""Drafts with a head that guesses a whole block of tokens in one pass."""

import numpy as np

from distill.decode.sampling import Guess, Sampler
from distill.llamacpp.dflash import Block, DFlashContext
from distill.util.tokens import shared_prefix


class BlockDrafter:
    """A block starts after the target's last token. Only its first guess costs a pass.

    The masks attend to each other, so the guesses depend a little on the block's `length`.
    """

    def __init__(self, head: DFlashContext) -> None:
        self._head = head
        self._target = head.target
        self._text: list[int] = []  # whose states it holds
        self._block: Block | None = None
        self.length = head.longest

    def draft_at_most(self, length: int) -> None:
        self.length = min(length, self._head.longest)

    def align(self, context: list[int], settled: int) -> None:
        start = min(settled, len(self._text))
        self._keep(start + shared_prefix([self._text[start:], context[start : len(self._text)]]))

    def backlog(self, context: list[int]) -> int:
        return 0 if self._block else max(self._known(context) - len(self._text), 1)

    def skip_to_last(self, context: list[int], last: int) -> None:
        """Reading costs it little, since it runs no layer."""

    def read(self, context: list[int]) -> None:
        self._keep(known := min(self._known(context), self._head.size))
        self._head.follow_target(known)
        self._text += context[len(self._text) : known]

    def guess(self, context: list[int], sampler: Sampler) -> Guess | None:
        logits = self._logits(context)
        return None if logits is None else sampler.guess(logits)

    def distributions(self, context: list[int], rows: int, sampler: Sampler) -> np.ndarray:
        probs = np.zeros((rows, self._target.vocab_size), np.float32)
        for row in range(rows):
            self._block = None
            if (logits := self._logits(context[: len(context) - rows + row + 1])) is not None:
                probs[row, : len(logits)] = sampler.probs(logits)
        return probs

    def _logits(self, context: list[int]) -> np.ndarray | None:
        known = self._known(context)
        if not self._block:
            self.read(context)
            anchor = context[known] if context[known] < self._head.vocab_size else 0
            self._block = self._head.block(anchor, self.length)
        logits = self._block(len(context) - 1 - known, context[-1])
        return None if logits is None else logits[: self._target.vocab_size]

    def _known(self, context: list[int]) -> int:
        return min(len(self._target.tokens[0]), len(context) - 1)

    def _keep(self, length: int) -> None:
        del self._text[length:]
        self._head.rewind(len(self._text))
        self._block = None
