"""A small model with the target's vocabulary."""

import numpy as np

from distill.eval.sampling import Proposal, Sampler
from distill.llamacpp import Context


class ModelDrafter:
    """Once its own context is full it proposes nothing, and the target goes on alone."""

    def __init__(self, context: Context, target_vocab: int) -> None:
        self._context, self._vocab = context, target_vocab

    def rewind(self, length: int) -> None:
        self._context.rewind(length)

    def read(self, context: list[int]) -> None:
        self._catch_up(context[: self._context.size], 0)

    def propose(self, context: list[int], limit: int, sampler: Sampler) -> Proposal:
        tokens: list[int] = []
        probs = []
        for _ in range(min(limit, self._context.size + 1 - len(context))):
            logits = self._catch_up(context + tokens, 1)[0]
            if sampler.greedy:
                tokens.append(int(logits.argmax()))
            else:
                probs.append(sampler.probs(logits))
                tokens.append(sampler.draw(probs[-1]))
        return Proposal(tokens, probs or None)

    def forecast(self, context: list[int], rows: int, sampler: Sampler) -> np.ndarray:
        probs = np.zeros((rows, self._vocab), np.float32)
        if (seen := rows - max(len(context) - self._context.size, 0)) > 0:
            probs[:seen] = sampler.probs(self._catch_up(context[: self._context.size], seen))
        return probs

    def _catch_up(self, context: list[int], outputs: int) -> np.ndarray:
        """Also hides the small difference in vocabulary size that llama.cpp allows."""
        own = self._context.model.vocab_size
        self._context.rewind(len(context) - outputs)
        unseen = [t if t < own else 0 for t in context[len(self._context.tokens[0]) :]]
        logits = self._context.feed(unseen, outputs)
        if own >= self._vocab:
            return logits[:, : self._vocab]
        return np.pad(logits, ((0, 0), (0, self._vocab - own)), constant_values=-np.inf)
