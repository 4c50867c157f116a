"""Copies a context's sequence into main memory, to go on from it later."""

import llama_cpp
import numpy as np

from distill.llamacpp.context import Context
from distill.llamacpp.recurrent import RecurrentContext, as_bytes, latest_checkpoint


def saved_bytes(context: Context) -> int:
    """Says how much memory `Saved(context)` would take."""
    context.hand_back()
    beside = [
        *context.states.up_to(len(context.tokens[0])).values(),
        *_checkpoints(context).values(),
    ]
    return llama_cpp.llama_state_seq_get_size(context.handle, 0) + sum(a.nbytes for a in beside)


class Saved:
    def __init__(self, context: Context) -> None:
        self.bytes = saved_bytes(context)
        self.tokens = list(context.tokens[0])
        self._states = {n: a.copy() for n, a in context.states.up_to(len(self.tokens)).items()}
        self._checkpoints = _checkpoints(context)
        self._is_recurrent = isinstance(context, RecurrentContext)
        self._cache = np.empty(llama_cpp.llama_state_seq_get_size(context.handle, 0), np.uint8)
        llama_cpp.llama_state_seq_get_data(
            context.handle, as_bytes(self._cache), len(self._cache), 0
        )

    def resume_point(self, shared: int) -> int:
        """Gives the most tokens, up to `shared`, that it can go on from."""
        if shared == len(self.tokens) or not self._is_recurrent:
            return shared
        return latest_checkpoint(self._checkpoints, shared)

    def restore(self, context: Context) -> None:
        """If llama.cpp can't take it back, the context is left empty."""
        context.rewind(0)
        if llama_cpp.llama_state_seq_set_data(
            context.handle, as_bytes(self._cache), len(self._cache), 0
        ):
            context.tokens[0] = list(self.tokens)
            for layer, kept in context.states.up_to(len(self.tokens)).items():
                kept[:] = self._states.get(layer, 0)
            if isinstance(context, RecurrentContext):
                context.checkpoints = dict(self._checkpoints)


def _checkpoints(context: Context) -> dict[int, np.ndarray]:
    return dict(context.checkpoints) if isinstance(context, RecurrentContext) else {}
