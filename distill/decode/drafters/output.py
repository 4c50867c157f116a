"""On a CPU we score a trimmed head's tokens ourselves, and only in the rows that are asked for.

llama.cpp would spread each row over the whole vocabulary, which takes longer than the block does.
"""

import numpy as np

from distill.families.shape import DRAFT_IDS
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import Model
from distill.llamacpp.bindings.product import product
from distill.llamacpp.residence import in_memory


def is_scored_here(head: Model) -> bool:
    """A GPU scores every row in less time than the host takes over one."""
    tensors = head.file.tensors
    return not head.gpu_layers and DRAFT_IDS in tensors and "output.scale" not in tensors


class OutputMatrix:
    """It has a row for each of a head's tokens."""

    def __init__(self, file: GGUFFile, threads: int, name: str = "output.weight") -> None:
        matrix, ids = in_memory(file.tensors[name]), file.tensors.get(DRAFT_IDS)
        self.ids = ids.copy().view("<i8").ravel() if ids else np.arange(matrix.dims[0])
        self._product = product(matrix, threads, None)

    def write(self, hidden: np.ndarray, logits: np.ndarray) -> None:
        logits.fill(-np.inf)
        logits[self.ids] = self._product(hidden)

    def add(self, hidden: np.ndarray, logits: np.ndarray) -> None:
        logits[self.ids] += self._product(hidden)
