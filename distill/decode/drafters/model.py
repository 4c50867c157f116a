"""Drafts with a small model that has the target's vocabulary."""

import numpy as np

from distill.decode.drafters import guess_from
from distill.decode.sampling import Guess, Sampler
from distill.llamacpp import Context
from distill.util.tokens import shared_prefix

_OPENING = 24  # tokens that are never skipped, because attention rests on them


class ModelDrafter:
    """Where the context is longer than its own, it skips the middle."""

    def __init__(self, context: Context, target_vocab: int) -> None:
        self._context = context
        self._vocab = target_vocab
        self._opening = min(_OPENING, context.size // 4)
        self._skipped = 0
        self._unmarked = True

    def align(self, context: list[int], settled: int) -> None:
        self._unmarked = True
        if self._skipped and settled < self._opening + self._skipped:
            self._skip(0)
        held = self._context.tokens[0]
        start = min(settled - self._skipped, len(held))
        since = context[start + self._skipped : len(held) + self._skipped]
        self._rewind(start + shared_prefix([held[start:], since]))

    def backlog(self, context: list[int]) -> int:
        unread = len(context) - self._skipped - len(self._context.tokens[0])
        return min(max(unread, 1), self._context.size)

    def skip_to_last(self, context: list[int], last: int) -> None:
        if self.backlog(context) > self._opening + last:
            self._skip(len(context) - self._opening - last)

    def read(self, context: list[int]) -> None:
        self.logits(context, 0)

    def guess(self, context: list[int], sampler: Sampler) -> Guess | None:
        return guess_from(self.logits(context, 1)[0], self._context.candidates, sampler)

    def distributions(self, context: list[int], rows: int, sampler: Sampler) -> np.ndarray:
        probs = np.zeros((rows, self._vocab), np.float32)
        if (seen := rows - max(len(context) - self._context.size, 0)) > 0:
            logits = self.logits(context[: self._context.size], seen)
            probs[:seen, : logits.shape[1]] = sampler.probs(logits)
        return probs

    def _skip(self, tokens: int) -> None:
        self._skipped = tokens
        self._rewind(self._opening)

    def _rewind(self, length: int) -> None:
        """A recurrent model may go further back, and read the rest with its next tokens."""
        self._context.rewind(self._context.resume_point(length))

    def logits(self, context: list[int], outputs: int) -> np.ndarray:
        """Gives logits after each of the last `outputs`, cut to the target's vocabulary."""
        size = self._context.size
        own = self._context.vocab_size
        if len(context) - self._skipped > size:
            self._skip(len(context) - size * 3 // 4)
        self._rewind(len(context) - self._skipped - outputs)
        held = len(self._context.tokens[0])
        unread = context[held : self._opening] + context[max(held, self._opening) + self._skipped :]
        logits = self._context.feed([token if 0 <= token < own else 0 for token in unread], outputs)
        if self._unmarked:  # Whatever comes after this is a guess, and may be taken back.
            self._context.mark()
            self._unmarked = False
        return logits[:, : self._vocab]
