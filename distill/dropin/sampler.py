"""Samples by the stock class's settings, with a draft."""

from collections.abc import Callable
from typing import Any

import numpy as np

from distill.decode.constraint import Constraint
from distill.decode.sampling import Draw, Guess, Sampler
from distill.llamacpp.chain import NO_TOKEN, Chain
from distill.util.errors import BadValue


class ChainSampler(Sampler):
    """Every token goes through llama.cpp's samplers once and in order, as it would without a draft.

    With `repeatable`, their choice stands, so a seed gives what it gives in the stock class.
    Otherwise they give the distribution, and speculative sampling accepts more of the draft.
    """

    def __init__(
        self,
        chain: Chain,
        settings: dict[str, Any],
        process: Callable[[np.ndarray], np.ndarray] | None,
        repeatable: bool,
        seed: int | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        temperature = settings["temp"]
        super().__init__(1 if temperature < 0 else temperature, seed, settings["min_p"])
        # Mirostat learns from its own choice.
        self.draws &= not (repeatable or settings["mirostat_mode"])
        penalties = [settings[f"{kind}_penalty"] for kind in ("repeat", "frequency", "presence")]
        self._bare = self.greedy and penalties == [1, 0, 0] and not settings["grammar"]
        self._chain = chain
        self._process = process
        self._constraint = constraint
        self._allowed: np.ndarray | None = None  # after the guesses that it last looked at

    def look_ahead(self, guesses: list[int]) -> list[int] | None:
        if not self._constraint:
            return None
        allowed = self._allowed = self._constraint.mask(guesses)
        count = np.count_nonzero(allowed)
        if count == np.count_nonzero(allowed[self._constraint.ends]):
            return []
        return [int(allowed.argmax())] if count == 1 else None

    def allows(self, token: int) -> bool:
        return self._allowed is None or bool(self._allowed[token])

    def guess(self, logits: np.ndarray, tokens: np.ndarray | None = None) -> Guess | None:
        if (allowed := self._allowed) is not None:
            logits = _masked(logits, allowed[: len(logits)] if tokens is None else allowed[tokens])
        return super().guess(logits, tokens)

    def choose(self, logits: np.ndarray, draw: Draw | None) -> int:
        if self._process:
            logits = self._process(logits.copy())
        if not self._constraint:
            return self._chosen(logits, draw)
        logits = _masked(logits, self._constraint.mask())
        if logits[token := self._chosen(logits, draw)] == -np.inf:
            raise BadValue(NO_TOKEN)
        self._constraint.accept(token)
        return token

    def _chosen(self, logits: np.ndarray, draw: Draw | None) -> int:
        if self._bare:
            return int(np.argmax(logits))
        token, candidates = self._chain.apply(logits)
        if draw:
            token = self._correct(draw, candidates["id"], candidates["p"])
        self._chain.accept(token)
        return token


def _masked(logits: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    return np.where(allowed, logits, np.float32(-np.inf))
