"""Has a GPU send back only a draft's best tokens, and not its whole vocabulary."""

import llama_cpp
import numpy as np

from distill.llamacpp.bindings.library import own
from distill.llamacpp.contexts.states import as_rows

_BEST = 32  # tokens


class BestTokens:
    """`rows` is the most that a slot has in one pass. Other tokens get minus infinity."""

    def __init__(
        self, handle: llama_cpp.llama_context_p, slots: int, rows: int, vocab_size: int
    ) -> None:
        self._handle = handle
        self._scores = np.full((slots * rows, vocab_size), -np.inf, np.float32)
        self._best = [np.empty(0, np.intc)] * len(self._scores)
        self.works = all([self._rank(slot) for slot in range(slots)])

    def of_rows(self, rows: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """Gives the last pass's logits, and each row's tokens in order."""
        for row in range(rows):
            # A back end that can't rank them sends them all.
            count = llama_cpp.llama_get_sampled_logits_count_ith(self._handle, row)
            ids = llama_cpp.llama_get_sampled_candidates_ith(self._handle, row)
            logits = llama_cpp.llama_get_sampled_logits_ith(self._handle, row)
            best = as_rows(ids, 1, count)[0].view(np.intc)
            self._scores[row, self._best[row]] = -np.inf
            self._scores[row, best] = as_rows(logits, 1, count)[0]
            self._best[row] = np.sort(best)
        return self._scores[:rows], self._best[:rows]

    def _rank(self, slot: int) -> bool:
        chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_top_k(_BEST))
        own(self, llama_cpp.llama_sampler_free, chain)
        return llama_cpp.llama_set_sampler(self._handle, slot, chain)
