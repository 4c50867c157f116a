"""A DFlash draft guesses a block of masked tokens in one pass.

Its cache is filled from the target's states. DSpark and DFlash 2 also let each guess depend on the
one before.
"""

from collections.abc import Callable

import llama_cpp
import numpy as np

from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import architectures
from distill.llamacpp.context import BATCH, Context, Row
from distill.llamacpp.head import HeadContext, has_valid_tables
from distill.llamacpp.model import Model
from distill.llamacpp.states import LAST_OUTPUT, Outline, outline_of, unreadable_layers
from distill.util.errors import DistillError, WrongTarget

# Takes a place in the block, from 0, and the token before it. Gives logits if it has any.
Block = Callable[[int, int], np.ndarray | None]


def target_mismatches(head: GGUFFile, target: Outline) -> list[str]:
    layers = head.setting("target_layers", [])
    width = head.setting("embedding_length")
    return unreadable_layers(layers, width, target, architectures.LAST_OUTPUT)


class DFlashContext(HeadContext):
    rows = 8

    def __init__(self, head: Model, target: Context, threads: int) -> None:
        if problems := target_mismatches(head.file, outline_of(target.model.file)):
            raise WrongTarget(target.model.name, head.name, problems)
        variant = llama_cpp.llama_model_dflash_variant(head.handle)
        if variant == llama_cpp.LLAMA_DFLASH_VARIANT_LILICORR:
            raise DistillError(f"{head.name} is a LiliCorr draft. Run it in llama-server.")
        self._mask: int = head.file.get("tokenizer.ggml.mask_token_id", -1)
        size = head.setting("block_size", 16)
        valid = 0 <= self._mask < head.vocab_size and 1 < size <= BATCH
        if not (valid and has_valid_tables(head, target.model)):
            raise DistillError(f"{head.name} is not a valid DFlash draft. Convert it again.")
        depth = target.model.file.depth
        layers = [LAST_OUTPUT if n == depth else n for n in head.setting("target_layers")]
        super().__init__(head, target, threads, layers, only_best=False)
        is_dspark = variant == llama_cpp.LLAMA_DFLASH_VARIANT_DSPARK
        self._unread = int(not (is_dspark and head.setting("sample_from_anchor", True)))  # rows
        self.longest: int = size - self._unread
        self._candidates: int = llama_cpp.llama_model_dflash_selector_top_k(head.handle)
        llama_cpp.llama_set_embeddings_nextn(self._handle, True, not self._candidates)
        llama_cpp.llama_set_causal_attn(self._handle, head.setting("attention.causal", False))

    def follow_target(self, end: int) -> None:
        """Makes the cache hold the target's first `end` positions."""
        self.rewind(end)
        for start in range(len(self.tokens[0]), end, BATCH):
            self._set_inputs(self.features(start, min(start + BATCH, end)))
            if self._steady:
                self._padded([0] * len(self._inputs), wanted=False)
            else:
                self.feed([0] * len(self._inputs), 0)

    def block(self, anchor: int, length: int) -> Block:
        """Guesses up to `length` tokens after `anchor`, which follows the cache."""
        held = len(self.tokens[0])
        rows = min(length + self._unread, self.size - held)
        if rows <= self._unread:
            return lambda place, before: None
        self._set_inputs(np.empty(0))
        tokens = [anchor, *[self._mask] * (rows - 1)]
        logits = self.feed_each({0: tokens}, 0 if self._candidates else rows)  # all in one pass
        found = (self.own_states(rows) if self._candidates else logits.copy())[self._unread :]
        self.rewind(held)

        def read(place: int, before: int) -> np.ndarray | None:
            if place >= len(found):
                return None
            return self._selected(found, place, before) if self._candidates else found[place]

        return read

    def _selected(self, lattice: np.ndarray, place: int, before: int) -> np.ndarray | None:
        """A row has its candidates, and then their scores after each of the row before's."""
        count = self._candidates
        earlier = lattice[place - 1, :count].astype(int).tolist() if place else [before]
        if before not in earlier:
            return None
        start = count * (1 + earlier.index(before))
        logits = np.full(self.vocab_size, -np.inf, np.float32)
        logits[lattice[place, :count].astype(int)] = lattice[place, start : start + count]
        return logits

    def _submit(self, rows: list[Row]) -> int:
        if not self._inputs.size:
            return super()._submit(rows)
        return self._vectors.process(rows, self._inputs_of(rows), tokens=False)
