"""Writes scored tokens in OpenAI's two forms. Control tokens have no text, unless `shown`."""

import codecs
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import Any

from distill.engine.scoring import Scored
from distill.llamacpp import Model


def chat_logprobs(model: Model, scores: Sequence[Scored], shown: Container[int]) -> dict[str, Any]:
    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        data = model.piece(token, token in shown)
        return {"token": data.decode(errors="ignore"), "bytes": list(data), "logprob": logprob}

    content = [
        entry(token, logprob) | {"top_logprobs": list(map(entry, top, logprobs))}
        for token, logprob, top, logprobs in scores
    ]
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """Follows one answer. `offset` is where the first token's text starts."""

    def __init__(self, model: Model, offset: int, shown: Container[int] = ()) -> None:
        self._model = model
        self._shown = shown
        self._offset = offset
        self._decoder = codecs.getincrementaldecoder("utf-8")("ignore")

    def of(self, scores: Sequence[Scored]) -> dict[str, Any]:
        offsets = []
        for token, *_ in scores:
            offsets.append(self._offset)
            self._offset += len(
                self._decoder.decode(self._model.piece(token, token in self._shown))
            )
        return {
            "tokens": [self._name(score.token) for score in scores],
            "text_offset": offsets,
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": list(map(self._by_name, scores)),
        }

    def _by_name(self, score: Scored) -> dict[str, float] | None:
        """Where two tokens have one text, the one that was chosen, or the likelier, keeps it."""
        if score.logprob is None:
            return None
        top = dict(zip(score.top, score.top_logprobs, strict=True)) | {score.token: score.logprob}
        owners = {self._name(score.token): score.token}
        named = {}
        for token, logprob in top.items():
            name = self._name(token)
            named[name if owners.setdefault(name, token) == token else f"token_id:{token}"] = (
                logprob
            )
        return named

    def _name(self, token: int) -> str:
        """A part of a character is written as OpenAI writes it."""
        data = self._model.piece(token)
        with suppress(UnicodeError):
            return data.decode()
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
