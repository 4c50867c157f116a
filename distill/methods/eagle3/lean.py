"""On a CPU, llama.cpp runs only the block of a head like ours. We fuse and score beside it.

That also lets the head copy tokens of the context that are outside its vocabulary.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from gguf import GGMLQuantizationType, quantize

from distill.decode.drafters.output import OutputMatrix, is_scored_here
from distill.decode.drafters.pairs import PairDrafter
from distill.decode.drafters.rare import RareTokens
from distill.formats.gguf_file import GGUFFile, Tensor, is_readable
from distill.formats.quant import BLOCK
from distill.llamacpp import Model, Slot
from distill.llamacpp.bindings.product import product
from distill.llamacpp.contexts.draft import DraftSlot
from distill.llamacpp.contexts.passes import Output, Passes, ready
from distill.llamacpp.residence import in_memory

_NEEDED = ("token_embd.weight", "fc.weight", "enc.output_norm.weight")
_FITTED = 4  # tokens for each channel
_RIDGE = 1e-3
_KEPT_ROWS = 4096


def is_lean(head: Model) -> bool:
    tensors = head.file.tensors
    if not (is_scored_here(head) and head.setting("norm_before_fc") and {*_NEEDED} <= {*tensors}):
        return False
    table, output = tensors[_NEEDED[0]], tensors["output.weight"]
    return not table.dims[1] % BLOCK and is_readable(table.type) and is_readable(output.type)


class Ends:
    """Holds what comes before the block, and what comes after it."""

    def __init__(self, file: GGUFFile, threads: int) -> None:
        self._table, fc, gain = (in_memory(file.tensors[name]) for name in _NEEDED)
        self._gain = gain.floats()
        self._epsilon: float = file.setting("attention.layer_norm_rms_epsilon")
        self.width = self._table.dims[1]
        self.output = OutputMatrix(file, threads)
        self._fc = product(fc, threads, None)
        matrix = _output_from_embedding(self._table, file.tensors["output.weight"], self.output.ids)
        self._guessed = product(matrix, threads, None)
        self._row = lru_cache(_KEPT_ROWS)(self._guessed_row)

    def fused(self, features: np.ndarray) -> np.ndarray:
        squares = np.einsum("ij,ij->i", features, features) / features.shape[1]
        normed = features * self._gain / np.sqrt(squares + self._epsilon)[:, None]
        return np.array([self._fc(row).copy() for row in normed])

    def rare_rows(self, tokens: list[int]) -> np.ndarray:
        return np.array(list(map(self._row, tokens)))

    def _guessed_row(self, token: int) -> np.ndarray:
        return self._guessed(self._table.rows([token]).floats()[0]).copy()


class LeanDrafter(PairDrafter):
    def __init__(self, head: DraftSlot, target: Slot, ends: Ends, layers: list[int]) -> None:
        super().__init__(head, target)
        self._ends = ends
        self._layers = layers
        self._rare = RareTokens(ends.output.ids, ends.width, ends.rare_rows)

    def target_states(self, start: int, end: int) -> Passes[np.ndarray]:
        return ready(self._ends.fused(self.target.states.at(self._layers, start, end)))

    def feed_pairs(self, tokens: Sequence[int], states: np.ndarray, wanted: int) -> Passes[Output]:
        held = len(self.head.slot.tokens)
        self._rare.note(tokens, held)
        output = yield from super().feed_pairs(tokens, states, wanted)
        hidden = self.head.slot.context.taps.unscored(output.rows)
        for row in range(len(tokens) - wanted, len(tokens)):
            self._ends.output.write(hidden[row], output.logits[row])
            self._rare.score(hidden[row], held + row, output.logits[row])
        return output


def _output_from_embedding(table: Tensor, output: Tensor, ids: np.ndarray) -> Tensor:
    """Fits the map from a token's embedding to its output row, on tokens that have both."""
    width = table.dims[1]
    rows = np.arange(0, len(ids), max(len(ids) // (_FITTED * width), 1))
    inputs = table.floats(ids[rows])
    gram = inputs.T @ inputs
    gram += (_RIDGE * gram.trace() / width + 1e-12) * np.eye(width, dtype=np.float32)
    matrix = np.ascontiguousarray(np.linalg.solve(gram, inputs.T @ output.floats(rows)).T)
    kind = GGMLQuantizationType.Q8_0
    return Tensor(matrix.shape, kind, quantize(matrix, kind))
