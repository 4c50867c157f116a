"""Gives each token's bytes, which is where two tokenizers meet."""

import re
from bisect import bisect_left

import numpy as np

from distill.llamacpp.model import Model

_STRAY = re.compile("([\udc80-\udcff]+)")  # bytes that are no whole character
_ANCHOR = "\n"


class TokenBytes:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.control = model.control_tokens
        self.pieces = [model.piece(token) for token in range(model.vocab_size)]
        # A byte token has the text of an ordinary one, which comes later and so wins.
        self.ids = {p: token for token, p in enumerate(self.pieces) if token not in self.control}
        self.ids.pop(b"", None)
        self.control_ids = {self.pieces[token]: token for token in self.control}
        self._sorted = sorted(self.ids)
        self._sorted_ids = np.array([self.ids[piece] for piece in self._sorted])
        self._longest = max(map(len, self._sorted), default=1)

    def encode(self, data: bytes) -> list[int]:
        """Encodes any bytes from the middle of a text, in ordinary tokens."""
        parts = _STRAY.split(data.decode(errors="surrogateescape"))
        return [token for part in parts if part for token in self._encode(part)]

    def extensions(self, token: int) -> np.ndarray:
        """Lists the longer tokens that start with this one's text."""
        if token in self.control or not (piece := self.pieces[token]):
            return self._sorted_ids[:0]
        start, end = (bisect_left(self._sorted, piece + x) for x in (b"\0", b"\xff" * 8))
        return self._sorted_ids[start:end]

    def _encode(self, text: str) -> list[int]:
        data = text.encode(errors="surrogateescape")
        if not _STRAY.match(text):
            # SentencePiece puts a space before a text, so the text goes after an anchor.
            anchor = _ANCHOR if self.model.vocabulary.kind == "llama" else ""
            tokens = self.model.tokenize(anchor + text)[len(self.model.tokenize(anchor)) :]
            if self.control.isdisjoint(tokens) and b"".join(self.pieces[t] for t in tokens) == data:
                return tokens
        return self._longest_first(data)

    def _longest_first(self, data: bytes) -> list[int]:
        tokens = []
        start = 0
        while start < len(data):
            ends = range(min(start + self._longest, len(data)), start, -1)
            end = next((end for end in ends if data[start:end] in self.ids), None)
            if end:
                tokens.append(self.ids[data[start:end]])
            start = end or start + 1
        return tokens
