"""Runs a multi-token head, which lies in the target's file or in one of its own."""

from collections.abc import Sequence

import numpy as np

from distill.decode.drafters.pairs import PairDrafter
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import Slot
from distill.llamacpp.bindings import architectures
from distill.llamacpp.contexts.draft import DraftSlot
from distill.llamacpp.contexts.passes import Kind, Output, Passes, ready
from distill.llamacpp.contexts.states import NEXTN, Outline
from distill.llamacpp.model import ASSISTANT


def own_head(file: GGUFFile) -> GGUFFile | None:
    """Gives a view of a model's multi-token head with its tables, if llama.cpp can run one."""
    heads = file.setting("nextn_predict_layers", 0)
    most = heads if file.architecture in architectures.SEVERAL_MTP_HEADS else 1
    blocks = tuple(f"blk.{file.depth + head}." for head in range(heads))
    needed = ["nextn.eh_proj", *architectures.MTP_NEEDS.get(file.architecture, ())]
    is_whole = all(f"{block}{name}.weight" in file.tensors for block in blocks for name in needed)
    if not (file.architecture in architectures.MTP and 0 < heads <= most and is_whole):
        return None
    kept = ("token_embd.", "output.", *blocks)
    return file.altered(
        file.metadata, {n: t for n, t in file.tensors.items() if n.startswith(kept)}
    )


def target_mismatches(head: GGUFFile, target: Outline) -> list[str]:
    if head.architecture == ASSISTANT:
        wanted = "gemma4", head.setting("embedding_length_out")
    elif own_head(head):
        wanted = head.architecture, head.setting("embedding_length")
    else:
        return [f"llama.cpp can't run this {head.architecture} head"]
    if wanted == target[:2]:
        return []
    return ["it is for a {} model of width {}, not a {} of {}".format(*wanted, *target)]


class MtpDrafter(PairDrafter):
    """The first token has no state before it, and is paired with zeros.

    Where there are several heads, the n-th makes the n-th guess, and each has a cache of its own.
    """

    first_pair = -1

    def __init__(self, head: DraftSlot, target: Slot) -> None:
        super().__init__(head, target)
        self._heads: int = head.slot.model.setting("nextn_predict_layers")
        self._chain: list[tuple[int, np.ndarray]] = []  # from the last pair of the target's on

    def target_states(self, start: int, end: int) -> Passes[np.ndarray]:
        return ready(self.target.states.at([NEXTN], start, end))

    def feed_pairs(self, tokens: Sequence[int], states: np.ndarray, wanted: int) -> Passes[Output]:
        held = len(self.head.slot.tokens)
        for head in range(1, self._heads):
            yield from self._feed_head(head, tokens, states, False)
            self.head.slot.rewind(held)
        self._chain = [(tokens[-1], states[-1:])]
        return (yield from self._feed_head(0, tokens, states, bool(wanted)))

    def feed_guess(self, token: int, state: np.ndarray) -> Passes[Output]:
        if len(self._chain) >= self._heads:
            return self._feed_head(self._heads - 1, [token], state, True)
        self.head.slot.rewind(len(self.head.slot.tokens) - len(self._chain))
        self._chain.append((token, state))
        tokens, states = zip(*self._chain, strict=True)
        return self._feed_head(len(tokens) - 1, tokens, np.concatenate(states), True)

    def _feed_head(
        self, head: int, tokens: Sequence[int], states: np.ndarray, wanted: bool
    ) -> Passes[Output]:
        return self.head.read(
            tokens, len(tokens) * wanted, states, Kind(vectors="state", head=head)
        )
