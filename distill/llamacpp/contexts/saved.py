"""Copies a slot's sequence into main memory, to go on from it later."""

import numpy as np

from distill.llamacpp.contexts.checkpoints import (
    CheckpointedSlot,
    latest_checkpoint,
    set_state,
    state_of,
    state_size,
)
from distill.llamacpp.contexts.slot import Slot


def saved_bytes(slot: Slot) -> int:
    """Says how much memory `Saved(slot)` would take."""
    slot.hand_back()
    beside = slot.states.bytes + sum(state.nbytes for state in (_checkpoints(slot) or {}).values())
    return state_size(slot) + beside


class Saved:
    def __init__(self, slot: Slot) -> None:
        self.bytes = saved_bytes(slot)
        self.tokens = list(slot.tokens)
        self._states = slot.states.copy()
        self._checkpoints = _checkpoints(slot)
        self._cache = state_of(slot)

    def resume_point(self, length: int) -> int:
        """Gives the most tokens, up to `length`, that it can go on from."""
        if length == len(self.tokens) or self._checkpoints is None:
            return length
        return latest_checkpoint(self._checkpoints, length)

    def restore(self, slot: Slot) -> None:
        """If llama.cpp can't take it back, the slot is left empty."""
        slot.rewind(0)
        slot.context.settle()
        if set_state(slot, self._cache):
            slot.tokens = list(self.tokens)
            slot.states = self._states.copy()
            if isinstance(slot, CheckpointedSlot):
                slot.checkpoints = dict(self._checkpoints or {})


def _checkpoints(slot: Slot) -> dict[int, np.ndarray] | None:
    return dict(slot.checkpoints) if isinstance(slot, CheckpointedSlot) else None
