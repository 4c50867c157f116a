"""Drafts with a small model that has the target's vocabulary."""

import numpy as np

from distill.decode.drafters import Drafter, guess_from
from distill.decode.sampling import Guess, Sampler
from distill.llamacpp.contexts.draft import DraftSlot
from distill.llamacpp.contexts.passes import Output, Passes, alone
from distill.util.errors import CacheFull
from distill.util.tokens import shared_prefix

_OPENING = 24  # tokens that are never skipped, because attention rests on them


class ModelDrafter(Drafter):
    """Where the context is longer than its own, it skips the middle."""

    def __init__(self, draft: DraftSlot, target_vocab: int) -> None:
        self._draft = draft
        self._slot = draft.slot
        self._vocab = target_vocab
        self._opening = min(_OPENING, self._slot.size // 4)
        self._skipped = 0
        self._unmarked = True

    def align(self, context: list[int], settled: int) -> None:
        self._unmarked = True
        if self._skipped and settled < self._opening + self._skipped:
            self._skip(0)
        held = self._slot.tokens
        start = min(settled - self._skipped, len(held))
        since = context[start + self._skipped : len(held) + self._skipped]
        self._rewind(start + shared_prefix([held[start:], since]))

    def backlog(self, context: list[int]) -> int:
        unread = len(context) - self._skipped - len(self._slot.tokens)
        return min(max(unread, 1), self._slot.size)

    def skip_to_last(self, context: list[int], last: int) -> None:
        if self.backlog(context) > self._opening + last:
            self._skip(len(context) - self._opening - last)

    def read(self, context: list[int]) -> Passes[None]:
        """The first guess reads a prompt that is too long, so that the middle is skipped once."""
        if len(self._slot.tokens) < len(context) - self._skipped <= self._slot.size:
            yield from self.output(context, 0)

    def guess(self, context: list[int], sampler: Sampler) -> Passes[Guess | None]:
        output = yield from self.output(context, 1)
        return guess_from(output, self._vocab, sampler) if output else None

    def distributions(self, context: list[int], rows: int, sampler: Sampler) -> np.ndarray:
        probs = np.zeros((rows, self._vocab), np.float32)
        size = self._slot.size
        seen = rows - max(len(context) - size, 0)
        if seen > 0 and (output := alone(self.output(context[:size], seen))):
            logits = output.spread(self._vocab)
            probs[:seen, : logits.shape[1]] = sampler.probs(logits)
        return probs

    def output(self, context: list[int], outputs: int) -> Passes[Output | None]:
        """Gives logits after each of the last `outputs`, unless others have filled the cache."""
        slot = self._slot
        if len(context) - self._skipped > slot.size:
            self._skip(len(context) - slot.size * 3 // 4)
        self._rewind(len(context) - self._skipped - outputs)
        held = len(slot.tokens)
        unread = context[held : self._opening] + context[max(held, self._opening) + self._skipped :]
        known = [token if 0 <= token < self._draft.vocab_size else 0 for token in unread]
        try:
            output = yield from self._draft.read(known, outputs)
        except CacheFull:  # Another vocabulary can take more tokens than the target's.
            self._skip(max(len(context) - 2 * self._opening, 0))
            return None
        if self._unmarked:  # Whatever comes after this is a guess, and may be taken back.
            slot.mark()
            self._unmarked = False
        return output

    def _skip(self, tokens: int) -> None:
        self._skipped = tokens
        self._rewind(self._opening)

    def _rewind(self, length: int) -> None:
        """A recurrent model may go further back, and read the rest with its next tokens."""
        self._slot.go_back(length)
