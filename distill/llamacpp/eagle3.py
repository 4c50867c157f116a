"""llama.cpp runs an EAGLE-3 head in two passes: it fuses the target's states, and then guesses."""

import numpy as np

from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import architectures
from distill.llamacpp.context import Context, Row
from distill.llamacpp.head import HeadContext, PairContext, has_valid_tables
from distill.llamacpp.library import last_error
from distill.llamacpp.model import Model
from distill.llamacpp.states import NEXTN, Outline, outline_of, unreadable_layers
from distill.util.errors import DistillError, WrongTarget

_FUSED = 8  # rows, on a GPU


class Eagle3Context(PairContext):
    def __init__(self, head: Model, target: Context, threads: int) -> None:
        _require_fit(head, target.model)
        depth = target.model.file.depth
        layers = [NEXTN if layer == depth else layer for layer in head.setting("target_layers")]
        super().__init__(head, target, threads, layers)
        # A context keeps only its last graph, so on a GPU each of the two passes has its own.
        self._fuser = None
        if self._steady:
            self._fuser = HeadContext(head, target, threads, layers, size=1, only_best=False)

    def target_states(self, start: int, end: int) -> np.ndarray:
        fuser = self._fuser or self
        features = self.features(start, end)
        count = max(len(features), _FUSED if self._steady else 0)
        held = len(fuser.tokens[0])  # this pass uses no positions, but llama.cpp checks them
        rows = [(0, held + row, (0,), True) for row in range(count)]
        self._restore_tiles()
        padded = features.take(range(count), 0, mode="clip")
        if fuser._vectors.process(rows, padded, tokens=False, encode=True):
            raise DistillError(f"llama.cpp failed to run {self.model.name}: {last_error()}")
        return fuser.own_states(len(features))

    def _submit(self, rows: list[Row]) -> int:
        return self._vectors.process(rows, self._inputs_of(rows), tokens=True)


def target_mismatches(head: GGUFFile, target: Outline) -> list[str]:
    """Says why a head can't read the hidden states of such a target."""
    width = head.setting("target_hidden_size")
    borrows = not {"token_embd.weight", "output.weight"} <= head.tensors.keys()
    if borrows and width == target.width:
        width = head.setting("embedding_length")
    return unreadable_layers(head.setting("target_layers", []), width, target, architectures.NEXTN)


def _require_fit(head: Model, target: Model) -> None:
    """llama.cpp checks none of this before it aborts."""
    if problems := target_mismatches(head.file, outline_of(target.file)):
        raise WrongTarget(target.name, head.name, problems)
    if (
        head.setting("block_count") != 1
        or head.setting("attention.key_length") != head.setting("attention.value_length")
        or not has_valid_tables(head, target)
    ):
        raise DistillError(f"{head.name} is not a valid EAGLE-3 head. Convert it again.")
