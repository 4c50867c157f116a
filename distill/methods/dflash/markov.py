"""DSpark's Markov head and confidence head both depend on the token before a place.

llama.cpp takes that to be the best token of the place before. The decoder may follow another.
"""

from functools import lru_cache

import numpy as np

from distill.decode.drafters.output import OutputMatrix
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp.residence import in_memory

_TABLES = ("markov_w1.weight", "markov_w2.weight")
_KEPT_ROWS = 4096  # Unpacking one takes as long as a guess.
_NOT_LINEAR = ("joint_proj", "markov_w2.scale")


def is_linear(file: GGUFFile) -> bool:
    """A recurrent Markov head's share can't be taken out again."""
    has_tables = set(_TABLES) <= file.tensors.keys()
    return has_tables and not any(part in name for name in file.tensors for part in _NOT_LINEAR)


class Markov:
    def __init__(self, file: GGUFFile, threads: int) -> None:
        table = self._table = in_memory(file.tensors[_TABLES[0]])
        self._row = lru_cache(_KEPT_ROWS)(lambda token: table.rows([token]).floats()[0])
        self._output = OutputMatrix(file, threads, _TABLES[1])
        width = file.setting("embedding_length")
        weight, bias = (file.tensors.get(f"conf_proj.{kind}") for kind in ("weight", "bias"))
        whole = weight.floats().ravel() if weight else np.zeros(width + self._table.dims[1])
        self._of_state, self._of_token = np.split(whole, [width])
        self._bias = float(bias.floats()[0]) if bias else 0.0

    def log_odds(self, hidden: np.ndarray) -> np.ndarray:
        """Gives each place's confidence, without the share of the token before."""
        return np.einsum("ij,j", hidden, self._of_state) + self._bias

    def add(
        self, logits: np.ndarray, token: int, instead_of: int | None, ids: np.ndarray | None = None
    ) -> float:
        """Adds a token's share to the logits of all tokens, or of these `ids`.

        Gives its share of the confidence's log-odds.
        """
        if not 0 <= token < self._table.dims[0]:
            return 0.0
        row = self._row(token) if instead_of is None else self._row(token) - self._row(instead_of)
        if ids is None:
            self._output.add(row, logits)
        else:
            logits += self._output.of_tokens(row, ids)
        return float(np.einsum("i,i", self._of_token, row))
