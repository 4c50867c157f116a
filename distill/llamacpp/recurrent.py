"""A recurrent or hybrid model's state can't forget a token, so it goes back to an earlier state.

For some architectures llama.cpp keeps a snapshot after each token of a short batch. Otherwise we
restore a checkpoint, and read again the tokens that should stay.
"""

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any

import llama_cpp
import numpy as np

from distill.llamacpp.context import BATCH, Context, Row
from distill.llamacpp.model import Model
from distill.util.errors import DistillError
from distill.util.tokens import shared_prefix

SNAPSHOTS = 7  # Each takes as much memory as the state itself.

_MOST_KEPT = 8
_NEWEST = 3  # Thinning spares so many checkpoints.
_TAIL = 16  # The next prompt tends to differ from this one within its last so many tokens.
_STATE_ONLY = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


def open_context(model: Model, size: int, threads: int, **options: Any) -> Context:
    """Opens one sequence that can be rewound, for any kind of model."""
    return (RecurrentContext if model.is_recurrent else Context)(model, size, threads, **options)


def allow_chains(params: llama_cpp.llama_context_params) -> None:
    params.n_seq_max = 1
    params.n_rs_seq = SNAPSHOTS


class RecurrentContext(Context):
    """It takes only chains, since branches can't share a state and then part."""

    takes_trees = False

    def __init__(self, model: Model, size: int, threads: int, **options: Any) -> None:
        super().__init__(model, size, threads, **options)
        self._snapshots: int = llama_cpp.llama_n_rs_seq(self._handle)
        self.checkpoints: dict[int, np.ndarray] = {}  # by how many tokens each has read
        self._passing: int | None = None  # This one makes way for the next that is marked.

    def feed(self, tokens: Sequence[int], outputs: int = 1) -> np.ndarray:
        """Leaves checkpoints along a prompt, for the next one to start from."""
        self.settle()
        self._check(0, tokens, outputs)
        last = max(len(tokens) - max(outputs, _TAIL), 0)
        for start in range(0, last, BATCH):
            self._save(len(self.tokens[0]))
            super().feed(tokens[start : min(start + BATCH, last)], 0)
        if len(tokens) > 1:
            self._save(len(self.tokens[0]))
        return super().feed(tokens[last:], outputs)

    def feed_tree(self, tokens: list[int], parents: list[int]) -> np.ndarray:
        if len(tokens) > self._snapshots + 1:
            self.mark()
        return super().feed_tree(tokens, parents)

    def mark(self) -> None:
        self.settle()
        if (length := len(self.tokens[0])) not in self.checkpoints:
            self.checkpoints.pop(self._passing or 0, None)
            self._save(length)
            self._passing = length

    def resume_point(self, length: int) -> int:
        if length >= len(self.tokens[0]):
            return length
        return latest_checkpoint(self.checkpoints, length)

    def adopt(self, tokens: list[int]) -> None:
        self.settle()
        self._drop_after(shared_prefix([self.tokens[0], tokens]))
        super().adopt(tokens)

    def _configure(self, params: llama_cpp.llama_context_params) -> None:
        allow_chains(params)

    def _remove(self, sequence: int, start: int) -> None:
        self._drop_after(start)
        if llama_cpp.llama_memory_seq_rm(self._memory, sequence, start, -1):
            return
        restored = self._restore()
        tokens = self.tokens[0]
        rows: list[Row] = [(tokens[at], at, (0,), False) for at in range(restored, start)]
        unwanted = self.unwanted
        self.unwanted = None  # It may be an earlier request that was given up.
        try:
            for first in range(0, len(rows), self._capacity):
                self._decode(rows[first : first + self._capacity])
        finally:
            self.unwanted = unwanted
        if len(rows) > 2 * _TAIL:  # Prompts that part here once will do so again.
            self._save(start)

    def _undo(self) -> None:
        """A batch that failed has spoilt the state."""
        del self.tokens[0][self._restore() :]

    def _save(self, length: int) -> None:
        if not length or length in self.checkpoints:
            return
        state = np.empty(llama_cpp.llama_state_seq_get_size_ext(self._handle, 0, _STATE_ONLY), "u1")
        llama_cpp.llama_state_seq_get_data_ext(
            self._handle, as_bytes(state), len(state), 0, _STATE_ONLY
        )
        self.checkpoints[length] = state
        if len(self.checkpoints) > _MOST_KEPT:
            older = sorted(self.checkpoints)[:-_NEWEST]
            del self.checkpoints[older[int(np.diff(older, prepend=0).argmin())]]

    def _restore(self) -> int:
        """Goes back to the latest checkpoint, and gives its length."""
        if length := max(self.checkpoints, default=0):
            state = self.checkpoints[length]
            if not llama_cpp.llama_state_seq_set_data_ext(
                self._handle, as_bytes(state), len(state), 0, _STATE_ONLY
            ):
                raise DistillError(f"llama.cpp can't restore the state of {self.model.name}.")
        super()._remove(0, length)
        return length

    def _drop_after(self, length: int) -> None:
        self.checkpoints = {at: state for at, state in self.checkpoints.items() if at <= length}
        if self._passing not in self.checkpoints:
            self._passing = None


def latest_checkpoint(checkpoints: Iterable[int], length: int) -> int:
    return max((at for at in checkpoints if at <= length), default=0)


def as_bytes(array: np.ndarray) -> Any:
    return array.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
