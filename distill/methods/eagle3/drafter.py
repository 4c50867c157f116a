"""llama.cpp runs an EAGLE-3 head in two passes: it fuses the target's states, and then guesses."""

import numpy as np

from distill.decode.drafters import Drafter
from distill.decode.drafters.pairs import PairDrafter
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import Model, Slot
from distill.llamacpp.bindings import architectures
from distill.llamacpp.contexts.draft import DraftSlot
from distill.llamacpp.contexts.head import has_valid_tables, open_head
from distill.llamacpp.contexts.passes import Feed, Kind, Passes
from distill.llamacpp.contexts.states import NEXTN, Outline, outline_of, unreadable_layers
from distill.methods.eagle3.lean import Ends, LeanDrafter, is_lean
from distill.util.errors import DistillError, WrongTarget

_FUSED = 8  # rows, on a GPU
_FUSING = Kind(tokens=False, encodes=True)


def drafters(head: Model, targets: list[Slot], threads: int) -> list[Drafter]:
    target = targets[0].context
    _require_fit(head, target.model)
    depth = target.model.file.depth
    layers = [NEXTN if layer == depth else layer for layer in head.setting("target_layers")]
    if is_lean(head):
        ends = Ends(head.file, threads)
        slots = open_head(head, target, threads, layers, scores=False)
        return [LeanDrafter(*own, ends, layers) for own in zip(slots, targets, strict=True)]
    fusers = slots = open_head(head, target, threads, layers)
    if head.gpu_layers:  # A context keeps only its last graph, so each of the two passes has one.
        fusers = open_head(head, target, threads, layers, size=1, only_best=False)
    return [Eagle3Drafter(*own, layers) for own in zip(slots, targets, fusers, strict=True)]


class Eagle3Drafter(PairDrafter):
    def __init__(self, head: DraftSlot, target: Slot, fuser: DraftSlot, layers: list[int]) -> None:
        super().__init__(head, target)
        self._fuser = fuser
        self._layers = layers

    def target_states(self, start: int, end: int) -> Passes[np.ndarray]:
        slot = self._fuser.slot
        count = max(end - start, _FUSED if self._fuser.rows else 0)
        features = self.target.states.at(self._layers, start, end)
        padded = features.take(range(count), 0, mode="clip")
        # This pass uses no positions, but llama.cpp checks them.
        output = yield Feed(slot, [0] * count, count, padded, _FUSING, position=len(slot.tokens))
        return self._fuser.own_states(output)[: end - start]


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
