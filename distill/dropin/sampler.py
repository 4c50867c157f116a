"""Samples by the stock class's settings, with a draft."""

from collections.abc import Callable
from typing import Any

import numpy as np

from distill.decode.sampling import Draw, Sampler
from distill.llamacpp.chain import Chain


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
    ) -> None:
        temperature = settings["temp"]
        super().__init__(1 if temperature < 0 else temperature, seed, settings["min_p"])
        # Mirostat learns from its own choice.
        self.draws &= not (repeatable or settings["mirostat_mode"])
        penalties = [settings[f"{kind}_penalty"] for kind in ("repeat", "frequency", "presence")]
        self._bare = self.greedy and penalties == [1, 0, 0] and not settings["grammar"]
        self._chain = chain
        self._process = process

    def choose(self, logits: np.ndarray, draw: Draw | None) -> int:
        if self._process:
            logits = self._process(logits.copy())
        if self._bare:
            return int(np.argmax(logits))
        token, candidates = self._chain.apply(logits)
        if draw:
            token = self._correct(draw, candidates["id"], candidates["p"])
        self._chain.accept(token)
        return token
