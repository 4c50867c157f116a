"""llama.cpp runs an EAGLE-3 head in two passes: it fuses the target's states, and then guesses."""

from collections.abc import Sequence

import llama_cpp
import numpy as np
from gguf import GGMLQuantizationType

from distill.families import capabilities_of
from distill.families.shape import DRAFT_IDS
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp.context import Context, Row
from distill.llamacpp.library import last_error
from distill.llamacpp.model import Model
from distill.llamacpp.states import as_rows
from distill.llamacpp.vectors import VectorBatch
from distill.util.errors import DistillError, WrongTarget


class Eagle3Context(Context):
    """Each position takes a token, and the state of the position before that token."""

    def __init__(self, head: Model, target: Context, threads: int) -> None:
        require_fit(head, target.model)
        super().__init__(head, target.size, threads, other=target)
        self._target = target  # its model may hold the head's tables
        self._vectors = VectorBatch(self._handle)
        self._width = head.setting("embedding_length")
        llama_cpp.llama_set_embeddings_nextn(self._handle, True, True)

    def fuse(self, features: np.ndarray) -> np.ndarray:
        """Maps up to a batch of [positions, 3 x the target's width] to [positions, width]."""
        held = len(self.tokens[0])  # this pass uses no positions, but llama.cpp checks them
        rows = [(0, held + row, (0,), True) for row in range(len(features))]
        self._restore_tiles()
        if self._vectors.process(rows, features, tokens=False, encode=True):
            raise DistillError(f"llama.cpp failed to run {self.model.name}: {last_error()}")
        return self.own_states(len(rows))

    def feed_pairs(self, tokens: Sequence[int], states: np.ndarray, *, wanted: bool) -> np.ndarray:
        """Gives logits for every row or none, which is all that llama.cpp offers here."""
        self._inputs = states
        return self.feed(tokens, len(tokens) * wanted)

    def own_states(self, count: int) -> np.ndarray:
        """Gives the head's states in the last pass, if its rows were wanted."""
        return as_rows(
            llama_cpp.llama_get_embeddings_nextn(self._handle), count, self._width
        ).copy()

    def _submit(self, rows: list[Row]) -> int:
        return self._vectors.process(rows, self._inputs, tokens=True)


def target_mismatches(head: GGUFFile, architecture: str, width: int, depth: int) -> list[str]:
    """Says why a head can't read the hidden states of such a target."""
    layers = head.get("eagle3.target_layers", [])
    wanted = head.get("eagle3.target_hidden_size")
    borrows = not {"token_embd.weight", "output.weight"} <= head.tensors.keys()
    if not capabilities_of(architecture).layer_inputs:
        return [f"llama.cpp does not give the hidden states of a {architecture} model"]
    if (
        wanted != width
        or not all(0 <= layer < depth for layer in layers)
        or (borrows and head.get("eagle3.embedding_length") != width)
    ):
        return [
            f"it reads layers {layers} at width {wanted}; the target has {depth} of width {width}"
        ]
    return []


def require_fit(head: Model, target: Model) -> None:
    """llama.cpp checks none of this before it aborts."""
    sizes = target.setting("embedding_length"), target.setting("block_count")
    if problems := target_mismatches(head.file, target.file.architecture, *sizes):
        raise WrongTarget(target.name, head.name, problems)
    tensors = head.file.tensors
    ids = tensors.get(DRAFT_IDS)
    table = tensors.get("token_embd.weight")
    if (
        head.setting("block_count") != 1
        or head.setting("attention.key_length") != head.setting("attention.value_length")
        or (table.dims[0] if table else target.vocab_size) < head.vocab_size
        or ("output.weight" not in tensors and (ids or head.vocab_size != target.vocab_size))
        or (ids and ids.type != GGMLQuantizationType.I64)
        or (ids and ids.data.view("<u8").max() >= head.vocab_size)
    ):
        raise DistillError(f"{head.name} is not a valid EAGLE-3 head. Convert it again.")
