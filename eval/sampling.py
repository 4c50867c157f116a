"""Exact speculative sampling (Chen et al., arXiv 2302.01318). Greedy is its limit at zero."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Proposal:
    tokens: list[int] = field(default_factory=list)
    # What each token was drawn from. None where it was not drawn but simply chosen.
    probs: list[np.ndarray] | None = None


class Sampler:
    def __init__(self, temperature: float, seed: int | list[int]) -> None:
        self.temperature, self.greedy = temperature, temperature == 0
        self._rng = np.random.default_rng(seed)

    def probs(self, logits: np.ndarray) -> np.ndarray:
        if self.greedy:
            return one_hot(logits.argmax(-1), logits.shape[-1])
        weights: np.ndarray = np.exp(
            (logits - logits.max(-1, keepdims=True)) / max(self.temperature, 1e-6)
        )
        weights /= weights.sum(-1, keepdims=True)
        return weights

    def draw(self, weights: np.ndarray) -> int:
        cumulative = weights.cumsum(dtype=np.float64)
        return int(cumulative.searchsorted(self._rng.random() * cumulative[-1], "right"))

    def verify(self, proposal: Proposal, logits: np.ndarray) -> list[int]:
        """The drafted tokens that survive, then one of the target's own.

        `logits` is [drafted + 1, vocabulary]. Token x is kept with probability min(1, p(x) / q(x)).
        """
        if self.greedy:
            own: list[int] = logits.argmax(-1).tolist()
            wrong = (i for i, token in enumerate(proposal.tokens) if token != own[i])
            return own[: next(wrong, len(proposal.tokens)) + 1]
        for i, token in enumerate(proposal.tokens):
            p = self.probs(logits[i])
            q = proposal.probs[i] if proposal.probs else one_hot(np.array(token), len(p))
            if self._rng.random() * q[token] >= p[token]:
                return [*proposal.tokens[:i], self.draw(residual(p, q))]
        return [*proposal.tokens, self.draw(self.probs(logits[-1]))]


def residual(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    """What the draft under-supplies. Drawing from it after a rejection undoes the draft's bias."""
    left: np.ndarray = np.maximum(p - q, 0)
    return left if left.any() else p


def one_hot(tokens: np.ndarray, vocab_size: int) -> np.ndarray:
    """Token -1 gives a row of zeros."""
    rows: np.ndarray = (tokens[..., None] == np.arange(vocab_size)).astype(np.float32)
    return rows
