"""Drafts with Medusa heads, which keep no context of their own."""

import numpy as np

from distill.decode.drafters import Drafter
from distill.decode.sampling import Guess, Sampler
from distill.llamacpp import Slot
from distill.llamacpp.contexts.passes import Passes, ready
from distill.methods.medusa.heads import MedusaHeads


class MedusaDrafter(Drafter):
    """`target` must hold a prefix of every context given."""

    def __init__(self, heads: MedusaHeads, target: Slot) -> None:
        self._heads = heads
        self._target = target
        self._layers = [target.context.taps.final]
        target.context.taps.watch(self._layers)

    def guess(self, context: list[int], sampler: Sampler) -> Passes[Guess | None]:
        logits = self._logits(context, len(context))
        return ready(None if logits is None else sampler.guess(logits))

    def distributions(self, context: list[int], rows: int, sampler: Sampler) -> np.ndarray:
        probs = np.zeros((rows, self._target.vocab_size), np.float32)
        for row in range(rows):
            if (logits := self._logits(context, len(context) - rows + row + 1)) is not None:
                probs[row] = sampler.probs(logits)
        return probs

    def _logits(self, context: list[int], end: int) -> np.ndarray | None:
        """Gives None straight after a prompt, whose states are not kept."""
        known = min(len(self._target.tokens), end - 1)
        state = self._target.states.at(self._layers, max(known - 1, 0), known)
        return self._heads.logits(state[0], context[end - 1], end - known) if state.any() else None
