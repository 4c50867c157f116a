"""Rebuilds a draft's token tables for a target's vocabulary."""

import numpy as np

from distill.llamacpp import Model
from distill.llamacpp.vocabulary.matching import same_language, source_rows
from distill.llamacpp.vocabulary.token_bytes import TokenBytes

_FADING = 0.5  # from one piece of a token to the next


class Transplant:
    """A token that both have keeps its rows. From a foreign vocabulary, any other is built from the
    draft's pieces of its text. What is left gets the mean row, which never wins.
    """

    def __init__(self, target: Model, draft: Model) -> None:
        wanted = target.vocabulary.tokens
        own = draft.vocabulary.tokens
        self.builds = not same_language(wanted, own)
        self.rows = source_rows(wanted, own)  # -1 where there is none to copy
        self._read: dict[int, list[int]] = {}  # pieces, by token
        self._written: dict[int, list[int]] = {}
        if self.builds:
            self._spell_out(TokenBytes(target), TokenBytes(draft))

    def embedding(self, table: np.ndarray) -> np.ndarray:
        """What follows a token depends most on its last piece."""
        return self._built(table, {token: pieces[::-1] for token, pieces in self._read.items()})

    def head(self, table: np.ndarray) -> np.ndarray:
        """A token is about as likely as its first piece, and the others pull that down."""
        return self._built(table, self._written)

    def _spell_out(self, target: TokenBytes, draft: TokenBytes) -> None:
        """Matches tokens by their bytes, since tokenizers write the same text in different ways."""
        for token, piece in enumerate(target.pieces):
            if token in target.control:
                self.rows[token] = draft.control_ids.get(piece, -1)
                read = draft.encode(b"\n")  # it parts two turns, and the text goes on
                ends = token == target.model.eos and draft.model.eos >= 0
                written = [draft.model.eos] if ends else []
            else:
                self.rows[token] = draft.ids.get(piece, -1)
                read = written = draft.encode(piece) if self.rows[token] < 0 else []
            if self.rows[token] < 0:
                self._read[token] = read
                self._written[token] = written

    def _built(self, table: np.ndarray, recipes: dict[int, list[int]]) -> np.ndarray:
        built = table[self.rows]
        built[self.rows < 0] = table.mean(axis=0)
        for token, pieces in recipes.items():
            if pieces:
                built[token] = np.average(table[pieces], 0, _FADING ** np.arange(len(pieces)))
        return built
