"""Speculative sampling is exact (Chen et al., arXiv 2302.01318). Greedy is its limit at zero."""

from bisect import bisect
from dataclasses import dataclass
from itertools import accumulate, islice
from math import exp, isfinite, log
from operator import neg

import numpy as np

_LEAST = log(1e-3)  # against the draft's favourite; rarer tokens are never proposed
_MOST_LIKELY = 1024  # Nor are any beyond so many.
_FEW = 64  # tokens
_CANDIDATES = 3


@dataclass(frozen=True, slots=True)
class Draw:
    """Holds a token that the draft drew, and the distribution that it came from."""

    token: int
    weights: dict[int, float]  # by token
    total: float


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
        """Makes a guess from the draft's logits, which may be for these `tokens` alone."""
        if tokens is None or len(tokens) > _FEW:
            likely = _likely(logits)
            logits, tokens = logits[likely], likely if tokens is None else tokens[likely]
        # So few take less time in plain Python than numpy takes to start.
        ranked = sorted(zip(logits.tolist(), tokens.tolist(), strict=True), reverse=True)
        if not ranked or not isfinite(best := ranked[0][0]):
            return None
        odds = {token: exp(logit - best) for logit, token in ranked if logit - best >= _LEAST}
        named = list(islice(odds, _CANDIDATES))
        draw = self._drawn(odds) if self.draws else None
        total = sum(odds.values())
        return Guess({t: odds[t] / total for t in ([draw.token, *named] if draw else named)}, draw)

    def _drawn(self, odds: dict[int, float]) -> Draw:
        least, power = min(self._min_p, 1), 1 / self.temperature
        weights = {token: own**power for token, own in odds.items() if own >= least}
        sums = list(accumulate(weights.values()))
        token = list(weights)[bisect(sums, self._rng.random() * sums[-1], hi=len(sums) - 1)]
        return Draw(token, weights, sums[-1])

    def choose(self, logits: np.ndarray, draw: Draw | None) -> int:
        """Chooses a token, which has the distribution of these logits whatever `draw` is."""
        if self.greedy:
            return int(logits.argmax())
        p = self.probs(logits)
        return self._correct(draw, np.arange(len(p)), p) if draw else self._draw(p)

    def choose_among(self, tokens: np.ndarray, logits: np.ndarray, draw: Draw | None) -> int:
        """Chooses as `choose` would, given at least its `best_tokens`, in any order."""
        return -max(zip(logits.tolist(), map(neg, tokens.tolist()), strict=True))[1]

    def _correct(self, draw: Draw, ids: np.ndarray, p: np.ndarray) -> int:
        """The draft's token x is kept with probability min(1, p(x) / q(x))."""
        q_drawn = draw.weights[draw.token] / draw.total
        if self._rng.random() * q_drawn < sum(p[ids == draw.token].tolist()):
            return draw.token
        if len(ids) <= _FEW:
            q = np.array([draw.weights.get(token, 0) for token in ids.tolist()])
        else:
            by_token = np.zeros(max(ids.max(), *draw.weights) + 1)
            by_token[list(draw.weights)] = list(draw.weights.values())
            q = by_token[ids]
        return int(ids[self._draw(residual(p, q / draw.total))])

    def _draw(self, weights: np.ndarray) -> int:
        cumulative = weights.cumsum(dtype=np.float64)
        return int(cumulative.searchsorted(self._rng.random() * cumulative[-1], "right"))


def _likely(logits: np.ndarray) -> np.ndarray:
    """Gives the places of the tokens that may be proposed."""
    places = np.flatnonzero(logits >= logits[logits.argmax()] + np.float32(_LEAST))
    if len(places) > _MOST_LIKELY:
        return places[logits[places].argpartition(-_MOST_LIKELY)[-_MOST_LIKELY:]]
    return places


def residual(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    """Gives what the draft under-supplies. Drawing from it after a rejection undoes the bias."""
    left: np.ndarray = np.maximum(p - q, 0)
    return left if left.any() else p


def one_hot(tokens: np.ndarray, vocab_size: int) -> np.ndarray:
    """Token -1 gives a row of zeros."""
    rows: np.ndarray = (tokens[..., None] == np.arange(vocab_size)).astype(np.float32)
    return rows
