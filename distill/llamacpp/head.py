"""Every head that llama.cpp runs has a context beside its target's, and is fed hidden states."""

from collections.abc import Sequence

import llama_cpp
import numpy as np
from gguf import GGMLQuantizationType

from distill.families.shape import DRAFT_IDS
from distill.llamacpp.context import Context, Row
from distill.llamacpp.draft import DraftContext
from distill.llamacpp.model import Model
from distill.llamacpp.states import as_rows
from distill.llamacpp.vectors import VectorBatch


class HeadContext(DraftContext):
    """It reads the target's states at `layers`."""

    rows = 4  # A head reads all that a step accepted.

    def __init__(
        self,
        head: Model,
        target: Context,
        threads: int,
        layers: Sequence[int],
        *,
        size: int | None = None,
        only_best: bool = True,
    ) -> None:
        self.target = target  # Its model may hold the head's tables.
        self.layers = layers
        super().__init__(head, size or target.size, threads, only_best=only_best, other=target)
        self._vectors = VectorBatch(self._handle)
        self._width: int = llama_cpp.llama_model_n_embd_out(head.handle)
        llama_cpp.llama_set_embeddings_nextn(self._handle, True, True)
        target.states.watch(layers)

    def features(self, start: int, end: int) -> np.ndarray:
        return self.target.states.at(self.layers, start, end)

    def own_states(self, count: int) -> np.ndarray:
        """Gives the head's states in the last pass, if its rows were wanted."""
        states = llama_cpp.llama_get_embeddings_nextn(self._handle)
        return as_rows(states, count, self._width).copy()

    def last_state(self) -> np.ndarray:
        """Gives the head's state after the last token that it was fed, as one row."""
        return self.own_states(self._last_row + 1)[-1:]

    def _set_inputs(self, states: np.ndarray) -> None:
        """They go with the tokens that are fed next."""
        self._inputs = states
        self._inputs_start = len(self.tokens[0])

    def _inputs_of(self, rows: list[Row]) -> np.ndarray:
        """Padding repeats the last."""
        start = rows[0][1] - self._inputs_start
        return self._inputs.take(range(start, start + len(rows)), 0, mode="clip")


class PairContext(HeadContext):
    """Each position takes a token, and the state of the position before that token."""

    first_pair = 0  # Pair p has the target's state at p.

    def target_states(self, start: int, end: int) -> np.ndarray:
        """Gives up to a batch of the target's states, in the form of the head's own."""
        return self.features(start, end)

    def feed_pairs(self, tokens: Sequence[int], states: np.ndarray, *, wanted: bool) -> np.ndarray:
        """Gives logits for every row or none, which is all that llama.cpp offers here."""
        self._set_inputs(states)
        return self.feed(tokens, len(tokens) * wanted)

    def feed_guess(self, token: int, state: np.ndarray) -> np.ndarray:
        """Feeds a pair that rests on the head's own last state."""
        return self.feed_pairs([token], state, wanted=True)


def has_valid_tables(head: Model, target: Model) -> bool:
    """Says whether each of its tokens has rows, in its own tables or the target's."""
    tensors = head.file.tensors
    ids = tensors.get(DRAFT_IDS)
    table = tensors.get("token_embd.weight")
    return not (
        (table.dims[0] if table else target.vocab_size) < head.vocab_size
        or ("output.weight" not in tensors and (ids or head.vocab_size != target.vocab_size))
        or (ids and ids.type != GGMLQuantizationType.I64)
        or (ids and ids.data.view("<u8").max() >= head.vocab_size)
    )
