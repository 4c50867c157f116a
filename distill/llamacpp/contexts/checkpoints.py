"""A recurrent state, or a sliding window, can't give up just any tokens, so it keeps checkpoints.

For some recurrent architectures llama.cpp has a snapshot after each token of a short batch, and a
window can go back a little. Otherwise we restore a checkpoint, and read again what should stay.
"""

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any

import llama_cpp
import numpy as np

from distill.llamacpp.contexts.context import Context
from distill.llamacpp.contexts.layout import BATCH
from distill.llamacpp.contexts.passes import PLAIN, Feed, Kind, Output, Passes
from distill.llamacpp.contexts.slot import Slot
from distill.util.errors import DistillError
from distill.util.tokens import shared_prefix

TAIL = 16  # The next prompt tends to differ from this one within its last so many tokens.

_MOST_STATES = 8
_MOST_WINDOWS = 3  # A window is far larger than a state.
_STATE_ONLY = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


class CheckpointedSlot(Slot):
    def __init__(self, context: Context, number: int) -> None:
        super().__init__(context, number)
        self.checkpoints: dict[int, np.ndarray] = {}  # by how many tokens each has read
        self._is_recurrent = self.model.is_recurrent
        self._passing: int | None = None  # This one makes way for the next that is marked.
        self._parted = 0  # Prompts that part here once will do so again.

    def read(
        self,
        tokens: Sequence[int],
        outputs: int = 1,
        vectors: np.ndarray | None = None,
        kind: Kind = PLAIN,
        *,
        more: bool = False,
    ) -> Passes[Output]:
        """Leaves checkpoints along a prompt, for the next one to start from."""
        self.settle()
        self.check(tokens, outputs, kind)
        start = len(self.tokens)
        end = start + len(tokens)
        stops = {self._parted}
        if self._is_recurrent:
            stops.update(range(start + -start % BATCH, end, BATCH))
        if not more and len(tokens) > 1:
            stops.add(max(end - max(outputs, TAIL), start))
        done = 0
        for stop in sorted(at - start for at in stops if start <= at <= end - max(outputs, 1)):
            own = None if vectors is None else vectors[done:stop]
            yield from super().read(tokens[done:stop], 0, own, kind)
            self._save(start + (done := stop))
        own = None if vectors is None else vectors[done:]
        return (yield from super().read(tokens[done:], outputs, own, kind))

    def tree(self, tokens: list[int], parents: list[int]) -> Feed:
        if self._is_recurrent and len(tokens) > self.context.snapshots + 1:
            self.mark()
        return super().tree(tokens, parents)

    def mark(self) -> None:
        self.settle()
        if (length := len(self.tokens)) not in self.checkpoints:
            self.checkpoints.pop(self._passing or 0, None)
            self._save(length)
            self._passing = length

    def resume_point(self, length: int) -> int:
        if length >= len(self.tokens) or (not self._is_recurrent and self._has_window(length)):
            return length
        return latest_checkpoint(self.checkpoints, length)

    def go_back(self, length: int) -> None:
        super().go_back(length)
        self._parted = length if length - len(self.tokens) > 2 * TAIL else 0

    def adopt(self, tokens: list[int]) -> None:
        self.settle()
        self._drop_after(shared_prefix([self.tokens, tokens]))
        super().adopt(tokens)

    def undo(self) -> None:
        """A pass that failed has spoilt a recurrent state."""
        super().undo()
        if self._is_recurrent:
            del self.tokens[self._restore() :]

    def _has_window(self, length: int) -> bool:
        oldest = llama_cpp.llama_memory_seq_pos_min(self.context.memory, self.number)
        return not length or oldest <= max(length - self.context.window + 1, 0)

    def _remove(self, start: int) -> None:
        self._drop_after(start)
        can = self._is_recurrent or self._has_window(start)
        if can and llama_cpp.llama_memory_seq_rm(self.context.memory, self.number, start, -1):
            return
        for first in range(self._restore(), start, self.context.capacity):
            part = self.tokens[first : min(first + self.context.capacity, start)]
            self.context.run([Feed(self, part, 0, position=first)])

    def _save(self, length: int) -> None:
        if not length or length in self.checkpoints:
            return
        self.checkpoints[length] = state_of(self, _STATE_ONLY)
        most = _MOST_WINDOWS if self.context.window else _MOST_STATES
        if len(self.checkpoints) > most:
            older = sorted(self.checkpoints)[: -(most // 2)]  # The newest are spared.
            del self.checkpoints[older[int(np.diff(older, prepend=0).argmin())]]

    def _restore(self) -> int:
        """Goes back to the latest checkpoint, and gives its length."""
        length = max(self.checkpoints, default=0)
        if length and not set_state(self, self.checkpoints[length], _STATE_ONLY):
            raise DistillError(f"llama.cpp can't restore the state of {self.model.name}.")
        super()._remove(length)
        return length

    def _drop_after(self, length: int) -> None:
        self.checkpoints = {at: state for at, state in self.checkpoints.items() if at <= length}
        if self._passing not in self.checkpoints:
            self._passing = None


def latest_checkpoint(checkpoints: Iterable[int], length: int) -> int:
    return max((at for at in checkpoints if at <= length), default=0)


def state_size(slot: Slot, flags: int = 0) -> int:
    return llama_cpp.llama_state_seq_get_size_ext(slot.context.handle, slot.number, flags)


def state_of(slot: Slot, flags: int = 0) -> np.ndarray:
    state = np.empty(state_size(slot, flags), np.uint8)
    handle = slot.context.handle
    llama_cpp.llama_state_seq_get_data_ext(handle, _bytes(state), len(state), slot.number, flags)
    return state


def set_state(slot: Slot, state: np.ndarray, flags: int = 0) -> bool:
    put = llama_cpp.llama_state_seq_set_data_ext
    return bool(put(slot.context.handle, _bytes(state), len(state), slot.number, flags))


def _bytes(array: np.ndarray) -> Any:
    return array.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
