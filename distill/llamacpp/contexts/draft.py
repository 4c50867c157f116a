"""Opens a draft's slots beside its target's, and reads into them.

On a GPU a draft keeps one shape for its passes, since llama.cpp keeps a graph, and CUDA replays
one, only while the shape of the batch stays the same.
"""

from collections.abc import Callable, Sequence

import llama_cpp
import numpy as np

from distill.llamacpp.contexts import slots_of
from distill.llamacpp.contexts.context import Context
from distill.llamacpp.contexts.layout import Layout
from distill.llamacpp.contexts.passes import PLAIN, Kind, Output, Passes
from distill.llamacpp.contexts.slot import Slot
from distill.llamacpp.contexts.states import as_rows
from distill.llamacpp.model import Model

_MOST_PASSES = 4  # A longer reading is faster in one batch, though that costs the graph.
_BEST = 32  # tokens that a GPU sends back
_GUESSES = 80  # cells that a slot may need beyond its target's tokens


class DraftSlot:
    """On a GPU, each of its passes with logits has `rows` rows. Elsewhere `rows` is 0."""

    def __init__(self, slot: Slot, rows: int = 0) -> None:
        self.slot = slot
        self.rows = rows
        self.vocab_size = slot.vocab_size  # of the tokens that it reads

    def read(
        self,
        tokens: Sequence[int],
        outputs: int = 1,
        vectors: np.ndarray | None = None,
        kind: Kind = PLAIN,
    ) -> Passes[Output]:
        if not (self.rows and outputs):
            return (yield from self.slot.read(tokens, outputs, vectors, kind))
        if len(tokens) <= self.rows:
            given = yield from self.padded(tokens, vectors, kind, wanted=True)
            return given.part(slice(-outputs, None), given.rows)
        self.slot.check(tokens, outputs, kind)
        first = len(tokens) - outputs
        first *= first > (_MOST_PASSES - 1) * self.rows
        yield from self.slot.read(tokens[:first], 0, _part(vectors, 0, first), kind)
        logits, candidates = [], []
        for start in range(first, len(tokens), self.rows):
            own = _part(vectors, start, start + self.rows)
            last = yield from self.padded(tokens[start : start + self.rows], own, kind, wanted=True)
            logits.append(last.logits.copy())
            candidates += [] if last.candidates is None else [last.candidates]
        tokens_of = np.concatenate(candidates) if candidates else None
        whole = Output(np.concatenate(logits), last.rows, tokens_of)
        return whole.part(slice(-outputs, None), last.rows)

    def padded(
        self, tokens: Sequence[int], vectors: np.ndarray | None, kind: Kind, *, wanted: bool
    ) -> Passes[Output]:
        """Repeats the last row up to `rows`, and takes that padding out again."""
        slot = self.slot
        count = len(tokens)
        end = len(slot.tokens) + count
        padded = [*tokens, *[tokens[-1]] * min(self.rows - count, slot.size - end)]
        own = None if vectors is None else vectors.take(range(len(padded)), 0, mode="clip")
        given = yield from slot.read(padded, len(padded) * wanted, own, kind)
        slot.rewind(end)
        return given.part(slice(count), slice(given.rows.start, given.rows.start + count))

    def own_states(self, output: Output) -> np.ndarray:
        """Gives a head's states in the rows of its last pass, if those were wanted."""
        context = self.slot.context
        width = llama_cpp.llama_model_n_embd_out(context.model.handle)
        states = llama_cpp.llama_get_embeddings_nextn(context.handle)
        return as_rows(states, output.rows.stop, width)[output.rows].copy()


def open_draft(
    model: Model,
    size: int,
    threads: int,
    count: int,
    *,
    rows: int = 2,  # A draft reads two tokens if all of its guesses were right, or else one.
    only_best: bool = True,
    apart: bool = False,
    scores: bool = True,
    other: Context | None = None,
    adjust: Callable[[Context], None] = lambda context: None,
) -> list[DraftSlot]:
    """Opens `count` slots, which share room for `size` tokens and for their guesses."""
    is_plain_recurrent = model.is_recurrent and not other
    rows *= bool(model.gpu_layers) and not is_plain_recurrent
    layout = Layout(
        count,
        count * _GUESSES,
        apart,
        speculates=is_plain_recurrent,
        scores=scores,
        kept_states=0,
        ranked_rows=rows * only_best,
    )
    context = Context(model, size, threads, layout, other=other, adjust=adjust)
    context.ranking.keep(_BEST)
    return [DraftSlot(slot, rows) for slot in slots_of(context)]


def _part(vectors: np.ndarray | None, start: int, end: int) -> np.ndarray | None:
    return None if vectors is None else vectors[start:end]
