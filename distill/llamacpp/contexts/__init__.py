"""A context is a KV cache, whose slots each hold a sequence and share its passes."""

from collections.abc import Sequence

import numpy as np

from distill.llamacpp.contexts.checkpoints import CheckpointedSlot
from distill.llamacpp.contexts.context import Context
from distill.llamacpp.contexts.layout import WIDEST, Layout
from distill.llamacpp.contexts.passes import Passes, together
from distill.llamacpp.contexts.slot import Slot
from distill.llamacpp.model import Model


def slots_of(context: Context) -> list[Slot]:
    """Call it once for a context, which then lives as long as any of its slots."""
    forgets = context.model.is_recurrent or context.window
    goes_back = not (context.layout.apart or context.layout.only_grows or context.other)
    kind = CheckpointedSlot if forgets and goes_back else Slot
    return [kind(context, number) for number in range(context.layout.slots)]


def open_slot(model: Model, size: int, threads: int, *, shows_layers: bool = False) -> Slot:
    """Opens a context for one sequence, which can go back to any token."""
    layout = Layout(speculates=True, shows_layers=shows_layers, ranked_rows=WIDEST)
    return slots_of(Context(model, size, threads, layout))[0]


def open_apart(model: Model, size: int, threads: int, count: int) -> list[Slot]:
    """Opens sequences that are written in lockstep, each with `size` cells of its own."""
    return slots_of(Context(model, size, threads, Layout(count, apart=True, kept_states=0)))


def open_plain(model: Model, size: int, threads: int, *, shows_layers: bool = False) -> Slot:
    """Opens one sequence that only grows or starts again, as when a text is scored."""
    layout = Layout(apart=True, kept_states=0, shows_layers=shows_layers)
    return slots_of(Context(model, size, threads, layout))[0]


def feed_each(feeds: dict[Slot, Sequence[int]], outputs: int = 1) -> np.ndarray:
    """Appends to these slots, and gives [len(feeds) * outputs, vocabulary] logits."""

    def read(slot: Slot) -> Passes[np.ndarray]:
        return (yield from slot.read(feeds[slot], outputs)).logits.copy()

    return np.concatenate(together(list(map(read, feeds))))
