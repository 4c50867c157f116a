"""On a CPU we score a trimmed head's tokens ourselves, and only in the rows that are asked for.

llama.cpp would spread each row over the whole vocabulary, which takes longer than the block does.
"""

from functools import cached_property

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
        self._matrix = matrix
        self._product = product(matrix, threads, None)

    def write(self, hidden: np.ndarray, logits: np.ndarray) -> None:
        logits.fill(-np.inf)
        logits[self.ids] = self._product(hidden)

    def add(self, hidden: np.ndarray, logits: np.ndarray) -> None:
        logits[self.ids] += self._product(hidden)

    def of_tokens(self, hidden: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Scores only these few. One that has no row gets another's score."""
        return self._floats[self._row_numbers.take(tokens, mode="clip")] @ hidden

    @cached_property
    def _floats(self) -> np.ndarray:
        return self._matrix.floats()

    @cached_property
    def _row_numbers(self) -> np.ndarray:
        numbers = np.zeros(self.ids.max() + 1, int)
        numbers[self.ids] = np.arange(len(self.ids))
        return numbers
