"""llama.cpp chains a DSpark block by each place's best token. This puts another in its stead."""

import numpy as np

from distill.families.shape import DRAFT_IDS
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp.bindings.product import product
from distill.llamacpp.residence import in_memory

_TABLES = ("markov_w1.weight", "markov_w2.weight")
_NOT_LINEAR = ("joint_proj", "markov_w2.scale")


def is_linear(file: GGUFFile) -> bool:
    """A recurrent Markov head's share can't be taken out again."""
    has_tables = set(_TABLES) <= file.tensors.keys()
    return has_tables and not any(part in name for name in file.tensors for part in _NOT_LINEAR)


class Markov:
    def __init__(self, file: GGUFFile, threads: int) -> None:
        self._table, output = (in_memory(file.tensors[name]) for name in _TABLES)
        self._output = product(output, threads, None)
        ids = file.tensors.get(DRAFT_IDS)
        self._ids = ids.copy().view("<i8").ravel() if ids else np.arange(output.dims[0])
        rank = self._table.dims[1]
        confidence = file.tensors.get("conf_proj.weight")
        self._confidence = confidence.floats().ravel()[-rank:] if confidence else np.zeros(rank)

    def swap(self, logits: np.ndarray, old: int, new: int) -> tuple[np.ndarray, float]:
        """Gives the logits after the `new` token, and the change in the confidence's log-odds."""
        if old == new or not 0 <= new < self._table.dims[0]:
            return logits, 0.0
        before, after = self._table.rows([old, new]).floats()
        logits = logits.copy()
        logits[self._ids] += self._output(after - before)
        return logits, float(np.einsum("i,i", self._confidence, after - before))
