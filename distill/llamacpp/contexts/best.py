"""Has a GPU send back only the best tokens of each row, and not the whole vocabulary."""

from collections.abc import Callable

import llama_cpp
import numpy as np

from distill.llamacpp.bindings.library import own
from distill.llamacpp.contexts.states import as_rows

MOST_BEST = 256  # tokens

_LEAST = 8  # A tie for first place is then broken as it is among all tokens.


class Ranking:
    """A slot may have up to `rows` rows of logits in a pass that is ranked. With 0, none is."""

    def __init__(
        self, handle: llama_cpp.llama_context_p, slots: int, rows: int, vocab_size: int
    ) -> None:
        self.rows = rows
        self.count = 0  # tokens in a row, or 0 for all
        self._handle = handle
        self._slots = slots
        self._vocab_size = vocab_size
        self._samplers: list[Callable[[], None]] = []  # Each of these frees one.

    def keep(self, count: int) -> None:
        """Later passes give at least so many tokens, or all for 0. A change rebuilds the graph."""
        count *= bool(self.rows) and count <= min(MOST_BEST, self._vocab_size // 2)
        if count == self.count or 0 < count < self.count:
            return
        self.count = count and max(count, _LEAST)
        earlier, self._samplers = self._samplers, []
        if not all([self._rank(slot) for slot in range(self._slots)]):
            self.rows = self.count = 0  # llama.cpp has then let go of every sampler.
        for free in earlier:
            free()

    def best(self, rows: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Gives the logits of the last pass's rows, and whose they are, in no order."""
        handle, size = self._handle, self._vocab_size
        count = llama_cpp.llama_get_sampled_logits_count_ith(handle, -rows)
        logits = as_rows(llama_cpp.llama_get_sampled_logits_ith(handle, -rows), rows, size)
        if count == size:  # This back end can't rank so many.
            return logits.copy(), None
        ids = as_rows(llama_cpp.llama_get_sampled_candidates_ith(handle, -rows), rows, size)
        return logits[:, :count].copy(), ids[:, :count].copy().view(np.intc)

    def _rank(self, slot: int) -> bool:
        if not self.count:
            return llama_cpp.llama_set_sampler(self._handle, slot, None)
        chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_top_k(self.count))
        self._samplers.append(own(self, llama_cpp.llama_sampler_free, chain))
        return llama_cpp.llama_set_sampler(self._handle, slot, chain)
