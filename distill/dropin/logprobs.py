"""Keeps log-probabilities as each token goes by. The stock class keeps every logit instead."""

import codecs
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

Spell = Callable[[int], bytes]

_LEAST = -9999.0  # JSON has no minus infinity, and OpenAI gives this.


class Scored(NamedTuple):
    token: int
    logprob: float | None
    top: dict[int, float]  # the likeliest tokens, best first


def scored(token: int, logits: np.ndarray | None, count: int) -> Scored:
    """The first token of a prompt has no logits."""
    if logits is None:
        return Scored(token, None, {})
    shifted = logits - logits.max()
    logprobs = np.maximum(shifted - np.log(np.exp(shifted).sum()), _LEAST)
    count = min(max(count, 0), len(logits))
    best = np.argpartition(shifted, -count)[-count:].tolist() if count else []
    top = {i: float(logprobs[i]) for i in sorted(best, key=lambda i: -shifted[i])}
    return Scored(token, float(logprobs[token]), top)


class Logprobs:
    """`shown` gives a token's bytes in the text, and `named` spells out special tokens too.

    `offset` is where the first token's text starts. A chat gets its own form of the entries.
    """

    def __init__(self, count: int, shown: Spell, named: Spell, offset: int, *, chat: bool) -> None:
        self._count = count
        self._shown = shown
        self._named = named
        self._offset = offset
        self._chat = chat
        self._decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        self.waiting: deque[Scored] = deque()

    def add(self, token: int, logits: np.ndarray | None) -> None:
        self.waiting.append(scored(token, logits, self._count))

    def take(self, count: int) -> dict[str, Any]:
        taken = [self.waiting.popleft() for _ in range(min(count, len(self.waiting)))]
        return self._of_chat(taken) if self._chat else self._of_completion(taken)

    def _of_chat(self, taken: list[Scored]) -> dict[str, Any]:
        def entry(token: int, logprob: float | None) -> dict[str, Any]:
            data = self._shown(token)
            return {"token": data.decode(errors="ignore"), "bytes": list(data), "logprob": logprob}

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in top.items()]}
            for token, logprob, top in taken
        ]
        return {"content": content, "refusal": None}

    def _of_completion(self, taken: list[Scored]) -> dict[str, Any]:
        offsets = []
        for entry in taken:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(self._shown(entry.token)))
        return {
            "tokens": [self._name(entry.token) for entry in taken],
            "text_offset": offsets,
            "token_logprobs": [entry.logprob for entry in taken],
            "top_logprobs": list(map(self._by_name, taken)),
        }

    def _by_name(self, entry: Scored) -> dict[str, float] | None:
        """Where two tokens have one text, the one that was chosen, or the likelier, keeps it."""
        if entry.logprob is None:
            return None
        owners = {self._name(entry.token): entry.token}
        named = {}
        for token, logprob in (entry.top | {entry.token: entry.logprob}).items():
            name = self._name(token)
            named[name if owners.setdefault(name, token) == token else f"token_id:{token}"] = (
                logprob
            )
        return named

    def _name(self, token: int) -> str:
        """A part of a character is written as OpenAI writes it."""
        data = self._named(token)
        with suppress(UnicodeError):
            return data.decode()
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
