"""Drafts with Gemma 4's assistant, which reads the target's own KV cache."""

import numpy as np

from distill.decode.drafters import Stateless, guess_from
from distill.decode.sampling import Guess, Sampler
from distill.llamacpp.mtp import AssistantContext


class AssistantDrafter(Stateless):
    """`target` must hold a prefix of every context given."""

    def __init__(self, head: AssistantContext) -> None:
        self._head = head
        self._target = head.target
        self._chain: tuple[int, np.ndarray] | None = None  # the next token to read, and its state

    def align(self, context: list[int], settled: int) -> None:
        self._chain = None

    def guess(self, context: list[int], sampler: Sampler) -> Guess | None:
        logits = self._logits(context)
        return None if logits is None else guess_from(logits, self._head.candidates, sampler)

    def distributions(self, context: list[int], rows: int, sampler: Sampler) -> np.ndarray:
        """It sees all that the target holds, so the target goes back, and then reads on again."""
        probs = np.zeros((rows, self._target.vocab_size), np.float32)
        held = list(self._target.tokens[0])
        for row in reversed(range(rows)):
            end = len(context) - rows + row + 1
            self._target.rewind(end - 1)
            self._chain = None
            if (logits := self._logits(context[:end])) is not None:
                probs[row, : len(logits)] = sampler.probs(logits)
        self._target.feed_for_states(held[len(self._target.tokens[0]) :])
        return probs

    def _logits(self, context: list[int]) -> np.ndarray | None:
        self._target.settle()
        if not (known := len(self._target.tokens[0])):
            return None
        start, state = self._chain or (known, self._head.features(known - 1, known))
        logits = None
        for token in context[start:]:
            logits = self._head.feed_guess(token, state)[0, : self._target.vocab_size]
            state = self._head.own_states(1)
        self._chain = len(context), state
        return logits
