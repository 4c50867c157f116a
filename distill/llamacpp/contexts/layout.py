"""Says how a context's cache is divided, and sets llama.cpp's parameters to match."""

from dataclasses import dataclass

import llama_cpp

from distill.llamacpp.model import Model

BATCH = 512
MOST_BRANCHES = 16
MOST_SLOTS = 128
KEPT_STATES = 1024  # are enough for a head, which reads each part of a prompt as the target does.
SNAPSHOTS = 7  # of a recurrent state, in each slot. Each takes as much memory as the state itself.
WIDEST = 16  # rows of a slot in a step on a GPU, unless a request asks for more

_MOST_RANKED = 256  # rows
_SMALL_WINDOW = 128  # tokens


@dataclass(frozen=True)
class Layout:
    slots: int = 1
    spare: int = 0  # The slots share a context's size in cells, and so many more.
    apart: bool = False  # Each has that size to itself instead, and keeps no checkpoints.
    only_grows: bool = False  # A slot only grows or starts again, so it keeps no checkpoints.
    speculates: bool = False  # It makes room for side branches, or for a state's snapshots.
    stretches: bool = False  # A slot may outgrow the context that the model was trained on.
    windowed: bool = False  # A layer with a sliding window keeps only that window.
    shows_layers: bool = False  # A head may read them, even where llama.cpp hides them.
    scores: bool = True  # Otherwise a pass ends before the output matrix, and its logits are junk.
    kept_states: int | None = None  # A slot keeps so many hidden states, or all.
    ranked_rows: int = 0  # A GPU may send only the best tokens of up to so many rows of a slot.
    one_head: bool = False  # No other reads its hidden states, so those may stay on a GPU.

    def configure(self, params: llama_cpp.llama_context_params, model: Model) -> None:
        """`params` has its `n_ctx` already."""
        window = model.setting("attention.sliding_window") or 0
        params.kv_unified = not self.apart
        params.n_outputs_max_per_seq = self.ranked_rows
        params.swa_full = (
            not (self.windowed and window) or 0 < params.n_ctx <= self.slots * window + BATCH
        )
        # llama.cpp makes room for a window, or a state, for each sequence, and a branch is one.
        is_free = params.swa_full or _has_small_windows(window)
        branches = self.speculates and is_free and not model.is_recurrent
        params.n_seq_max = self.slots + (MOST_BRANCHES - 1) * branches
        params.n_rs_seq = SNAPSHOTS if self.speculates and model.is_recurrent else 0

    def window_cells(self, window: int, context: int) -> int:
        """Says how many cells a layer with a sliding window has."""
        branches = (MOST_BRANCHES - 1) * (self.speculates and _has_small_windows(window))
        return min(window * (self.slots + branches) + BATCH, context)


ONE = Layout()


def ranked_rows(slots: int, speculates: bool) -> int:
    """Gives a target's. Its graph has nodes for each of them in each slot, used or not."""
    rows = WIDEST if speculates else 1
    return rows * (slots * rows <= _MOST_RANKED)


def _has_small_windows(window: int) -> bool:
    return 0 < window <= _SMALL_WINDOW
