"""A draft on a GPU keeps one shape for its passes, and sends back only its best tokens.

llama.cpp keeps a graph, and CUDA replays one, only while the shape of the batch stays the same.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import llama_cpp
import numpy as np

from distill.llamacpp.context import Context
from distill.llamacpp.model import Model
from distill.llamacpp.states import as_rows

_BEST = 32  # tokens
_MOST_PASSES = 4  # A longer reading is faster in one batch, though that costs the graph.


class DraftContext(Context):
    """On a CPU it is any context. Without `only_best`, it gives all logits on a GPU too."""

    # A draft reads two tokens when all of its guesses were right, and otherwise one.
    rows = 2

    def __init__(
        self, model: Model, size: int, threads: int, *, only_best: bool = True, **options: Any
    ) -> None:
        self._steady = bool(model.gpu_layers)
        self._only_best = self._steady and only_best
        super().__init__(model, size, threads, **options)
        self._last_row = 0  # of the last pass, before any padding
        self._scores = np.full((self.rows, model.vocab_size), -np.inf, np.float32)
        self._best = [np.empty(0, np.intc)] * self.rows

    def feed(self, tokens: Sequence[int], outputs: int = 1) -> np.ndarray:
        """Tokens that are not among the best have logits of minus infinity."""
        self._check(0, tokens, outputs)
        if not (self._steady and outputs):
            self._last_row = outputs - 1
            return super().feed(tokens, outputs)
        if len(tokens) - outputs > (_MOST_PASSES - 1) * self.rows:
            super().feed(tokens[:-outputs], 0)
            tokens = tokens[-outputs:]
        if len(tokens) <= self.rows:
            return self._pass(tokens)[-outputs:]
        parts = (tokens[start : start + self.rows] for start in range(0, len(tokens), self.rows))
        return np.concatenate([self._pass(part).copy() for part in parts])[-outputs:]

    @property
    def candidates(self) -> np.ndarray | None:
        return self._best[self._last_row] if self._only_best else None

    def _pass(self, tokens: Sequence[int]) -> np.ndarray:
        self._last_row = len(tokens) - 1
        return self._padded(tokens, wanted=True)

    def _padded(self, tokens: Sequence[int], *, wanted: bool) -> np.ndarray:
        end = len(self.tokens[0]) + len(tokens)
        padded = [*tokens, *[tokens[-1]] * min(self.rows - len(tokens), self.size - end)]
        logits = super().feed(padded, len(padded) * wanted)
        self.rewind(end)
        return logits[: len(tokens)]

    def _configure(self, params: llama_cpp.llama_context_params) -> None:
        super()._configure(params)
        params.n_outputs_max_per_seq = self.rows

    def _open(self, threads: int, other: Context | None) -> llama_cpp.llama_context_p:
        handle = super()._open(threads, other)
        if self._only_best:
            chain = llama_cpp.llama_sampler_chain_init(
                llama_cpp.llama_sampler_chain_default_params()
            )
            llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_top_k(_BEST))
            weakref.finalize(self, llama_cpp.llama_sampler_free, chain).atexit = False
            self._only_best = llama_cpp.llama_set_sampler(handle, 0, chain)
        return handle

    def _logits(self, outputs: int) -> np.ndarray:
        if not self._only_best:
            return super()._logits(outputs)
        for row in range(outputs):
            # A back end that can't rank them sends them all.
            count = llama_cpp.llama_get_sampled_logits_count_ith(self._handle, row)
            ids = llama_cpp.llama_get_sampled_candidates_ith(self._handle, row)
            logits = llama_cpp.llama_get_sampled_logits_ith(self._handle, row)
            best = as_rows(ids, 1, count)[0].view(np.intc)
            self._scores[row, self._best[row]] = -np.inf
            self._scores[row, best] = as_rows(logits, 1, count)[0]
            self._best[row] = np.sort(best)
        return self._scores[:outputs]
