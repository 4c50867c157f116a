"""Speculative sampling is exact (Chen et al., arXiv 2302.01318). Greedy is its limit at zero."""

from dataclasses import dataclass

import numpy as np

_LEAST_ODDS = 1e-3  # against the draft's favourite; rarer tokens are never proposed
_CANDIDATES = 3


@dataclass(frozen=True, slots=True)
class Draw:
    """Holds a token that the draft drew, and the distribution that it came from."""

    token: int
    ids: np.ndarray
    probs: np.ndarray


@dataclass(frozen=True, slots=True)
class Guess:
    """Holds what a drafter expects at one position."""

    confidence: dict[int, float]  # by token, its own choice first
    draw: Draw | None = None
    log_odds: float | None = None  # that its choice is accepted, from a confidence head

    @property
    def token(self) -> int:
        return next(iter(self.confidence))


class Sampler:
    """Chooses the target's tokens. A drafted token is accepted if it is the one chosen."""

    def __init__(self, temperature: float, seed: int | list[int] | None, min_p: float = 0) -> None:
        self.temperature = max(temperature, 1e-6)
        self.greedy = temperature == 0
        self.draws = not self.greedy  # whether the draft draws its token, or gives its favourite
        self.best_tokens = int(self.greedy)  # It chooses among so many of the best, or all for 0.
        self._min_p = min_p
        self._rng = np.random.default_rng(seed)

    def probs(self, logits: np.ndarray) -> np.ndarray:
        if self.greedy:
            return one_hot(logits.argmax(-1), logits.shape[-1])
        weights: np.ndarray = np.exp((logits - logits.max(-1, keepdims=True)) / self.temperature)
        weights /= weights.sum(-1, keepdims=True)
        return weights

    def look_ahead(self, guesses: list[int]) -> list[int] | None:
        """Moves past these guesses. Where a grammar leaves a draft no choice, gives what is left.

        That is the token that it forces, or none if the answer can only end.
        """
        return None

    def allows(self, token: int) -> bool:
        """Says whether a token may come after the guesses that it last looked at."""
        return True

    def guess(self, logits: np.ndarray, tokens: np.ndarray | None = None) -> Guess | None:
        """Makes a guess from the draft's logits, which may be for these sorted `tokens` alone."""
        best = logits[logits.argmax()]
        if not np.isfinite(best):
            return None
        ids = np.flatnonzero(logits >= best + np.log(_LEAST_ODDS, dtype=np.float32))
        odds = np.exp(logits[ids] - best, dtype=np.float64)
        ids = ids if tokens is None else tokens[ids]
        ranked = odds.argsort()[: -_CANDIDATES - 1 : -1].tolist()
        draw = None
        if self.draws:
            weights = odds ** (1 / self.temperature) * (odds >= min(self._min_p, 1))
            ranked.insert(0, self._draw(weights))
            draw = Draw(int(ids[ranked[0]]), ids, weights / weights.sum())
        shares = odds[ranked] / odds.sum()
        return Guess(dict(zip(ids[ranked].tolist(), shares.tolist(), strict=True)), draw)

    def choose(self, logits: np.ndarray, draw: Draw | None) -> int:
        """Chooses a token, which has the distribution of these logits whatever `draw` is."""
        if self.greedy:
            return int(logits.argmax())
        p = self.probs(logits)
        return self._correct(draw, np.arange(len(p)), p) if draw else self._draw(p)

    def choose_among(self, tokens: np.ndarray, logits: np.ndarray, draw: Draw | None) -> int:
        """Chooses as `choose` would, given at least its `best_tokens`, in rising order."""
        return int(tokens[logits.argmax()])

    def _correct(self, draw: Draw, ids: np.ndarray, p: np.ndarray) -> int:
        """The draft's token x is kept with probability min(1, p(x) / q(x))."""
        q_drawn = draw.probs[draw.ids.searchsorted(draw.token)]
        if self._rng.random() * q_drawn < p[ids == draw.token].sum():
            return draw.token
        at = draw.ids.searchsorted(ids).clip(max=len(draw.ids) - 1)
        return int(ids[self._draw(residual(p, draw.probs[at] * (draw.ids[at] == ids)))])

    def _draw(self, weights: np.ndarray) -> int:
        cumulative = weights.cumsum(dtype=np.float64)
        return int(cumulative.searchsorted(self._rng.random() * cumulative[-1], "right"))


def residual(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    """Gives what the draft under-supplies. Drawing from it after a rejection undoes the bias."""
    left: np.ndarray = np.maximum(p - q, 0)
    return left if left.any() else p


def one_hot(tokens: np.ndarray, vocab_size: int) -> np.ndarray:
    """Token -1 gives a row of zeros."""
    rows: np.ndarray = (tokens[..., None] == np.arange(vocab_size)).astype(np.float32)
    return rows
