"""On a CPU, llama.cpp runs only the block of a head like ours. We fuse and score beside it.

Its own graph scores every row of a pass, and spreads each over the whole vocabulary. That takes
longer than the block does. Scoring here also lets the head copy tokens outside its vocabulary.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from gguf import GGMLQuantizationType, quantize

from distill.decode.drafters.pairs import PairDrafter
from distill.decode.drafters.rare import RareTokens
from distill.families.shape import DRAFT_IDS
from distill.formats.gguf_file import GGUFFile, Tensor
from distill.formats.gguf_writer import LazyTensor, blank_vocabulary, write_gguf
from distill.formats.quant import BLOCK, WRITABLE
from distill.llamacpp import Model, Slot
from distill.llamacpp.bindings.product import product
from distill.llamacpp.contexts.draft import DraftSlot
from distill.llamacpp.contexts.passes import Output, Passes, ready
from distill.llamacpp.residence import in_memory
from distill.util.files import cache_home, scratch_folder

_MATRICES = ("token_embd.weight", "output.weight", "fc.weight")
_NORMS = ("enc.output_norm.weight", "output_norm.weight")
_FITTED = 4  # tokens for each channel
_RIDGE = 1e-3
_KEPT_ROWS = 4096


def is_lean(file: GGUFFile, gpu_layers: int) -> bool:
    """A GPU scores every row in less time than the host takes over one."""
    if gpu_layers or not {*_MATRICES, *_NORMS, DRAFT_IDS} <= file.tensors.keys():
        return False
    table, output, fc = (file.tensors[name] for name in _MATRICES)
    (rows,), width = file.tensors[DRAFT_IDS].dims[:1], table.dims[-1]
    is_whole = output.dims == (rows, width) and fc.dims[0] == width and not width % BLOCK
    return is_whole and bool(file.setting("norm_before_fc")) and table.type in WRITABLE


def block_alone(head: Model) -> Model:
    """Loads a copy whose output has only a few rows. Its file is gone once it is loaded."""
    file = head.file
    few = {name: file.tensors[name] for name in ("output.weight", DRAFT_IDS)}
    tensors = {name: LazyTensor(t.dims, t.type, t.copy) for name, t in file.tensors.items()}
    for name, tensor in few.items():
        rows = tensor.data.reshape(tensor.dims[0], -1)[:BLOCK]
        tensors[name] = LazyTensor((len(rows), *tensor.dims[1:]), tensor.type, rows.copy)
    metadata = {key: own for key, own in file.metadata.items() if not key.startswith("tokenizer.")}
    metadata |= blank_vocabulary(file.architecture, head.vocab_size)
    with scratch_folder(cache_home()) as folder:
        write_gguf(folder / "block.gguf", file.architecture, metadata, tensors)
        return Model(folder / "block.gguf", name=head.name)


class Ends:
    """Holds what comes before the block, and what comes after it."""

    def __init__(self, file: GGUFFile, threads: int) -> None:
        self._table, output, fc = (in_memory(file.tensors[name]) for name in _MATRICES)
        self._fc_gain, self._gain = (file.tensors[name].floats() for name in _NORMS)
        self._epsilon: float = file.setting("attention.layer_norm_rms_epsilon")
        self.ids = file.tensors[DRAFT_IDS].copy().view("<i8").ravel()
        self.width = len(self._gain)
        self._fc = product(fc, threads, None)
        self.output = product(output, threads, None)
        self._guessed = product(
            _output_from_embedding(self._table, output, self.ids), threads, None
        )
        self._row = lru_cache(_KEPT_ROWS)(self._guessed_row)

    def fused(self, features: np.ndarray) -> np.ndarray:
        return np.array([self._fc(self._normal(row, self._fc_gain)).copy() for row in features])

    def hidden(self, state: np.ndarray) -> np.ndarray:
        return self._normal(state, self._gain)

    def rare_rows(self, tokens: list[int]) -> np.ndarray:
        return np.array(list(map(self._row, tokens)))

    def _guessed_row(self, token: int) -> np.ndarray:
        return self._guessed(self._table.rows([token]).floats()[0]).copy()

    def _normal(self, row: np.ndarray, gain: np.ndarray) -> np.ndarray:
        return row * gain * (np.einsum("i,i", row, row) / len(row) + self._epsilon) ** -0.5


class LeanDrafter(PairDrafter):
    def __init__(self, head: DraftSlot, target: Slot, ends: Ends, layers: list[int]) -> None:
        super().__init__(head, target)
        self._ends = ends
        self._layers = layers
        self._rare = RareTokens(ends.ids, ends.width, ends.rare_rows)

    def target_states(self, start: int, end: int) -> Passes[np.ndarray]:
        return ready(self._ends.fused(self.target.states.at(self._layers, start, end)))

    def feed_pairs(self, tokens: Sequence[int], states: np.ndarray, wanted: int) -> Passes[Output]:
        held = len(self.head.slot.tokens)
        self._rare.note(tokens, held)
        output = yield from super().feed_pairs(tokens, states, wanted)
        own = self.head.own_states(output) if wanted else states
        for row in range(len(tokens) - wanted, len(tokens)):
            hidden = self._ends.hidden(own[row])
            output.logits[row, self._ends.ids] = self._ends.output(hidden)
            self._rare.score(hidden, held + row, output.logits[row])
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
