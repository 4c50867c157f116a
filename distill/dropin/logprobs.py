"""Keeps log-probabilities as each token goes by. The stock class keeps every logit instead."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class _Scored(NamedTuple):
    token: int
    logprob: float | None
    top: dict[str, float] | None


class Logprobs:
    """`offset` is where the first token's text starts."""

    def __init__(self, count: int, spell: Callable[[list[int]], bytes], bos: int, offset: int):
        self._count = count
        self._spell = spell
        self._bos = bos
        self._offset = offset
        self._waiting: deque[_Scored] = deque()

    def add(self, token: int, logits: np.ndarray | None) -> None:
        """The first token of a prompt has no logits."""
        if logits is None:
            self._waiting.append(_Scored(token, None, None))
            return
        shifted = logits - logits.max()
        total = np.log(np.exp(shifted).sum())
        count = min(max(self._count, 0), len(logits))
        best = np.argpartition(shifted, -count)[-count:].tolist() if count else []
        ranked = [*sorted(best, key=lambda i: -shifted[i]), token]
        top = {self._text([i]): float(shifted[i] - total) for i in ranked}
        self._waiting.append(_Scored(token, float(shifted[token] - total), top))

    def take(self, count: int) -> dict[str, Any]:
        taken = [self._waiting.popleft() for _ in range(min(count, len(self._waiting)))]
        taken = [scored for scored in taken if scored.token != self._bos]
        spelt = b""
        offsets = []
        for scored in taken:
            offsets.append(self._offset + len(spelt.decode(errors="ignore")))
            spelt += self._spell([scored.token])
        self._offset += len(spelt.decode(errors="ignore"))
        return {
            "tokens": [self._text([scored.token]) for scored in taken],
            "text_offset": offsets,
            "token_logprobs": [scored.logprob for scored in taken],
            "top_logprobs": [scored.top for scored in taken],
        }

    def _text(self, tokens: list[int]) -> str:
        return self._spell(tokens).decode(errors="ignore")
