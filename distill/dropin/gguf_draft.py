"""Lets the stock class use our drafts, and our decoder use the stock class's."""

import os
import sys
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from distill.decode.proposers import LONGEST_DRAFT, Proposer
from distill.decode.sampling import Sampler
from distill.decode.speculation import Speculation, count_step, count_token
from distill.decode.tree import Node, as_batch, chain
from distill.formats.rundir import run_draft
from distill.llamacpp import Context
from distill.llamacpp.placement import gpu_layers_for
from distill.llamacpp.stock import LlamaDraftModel, StockLlama
from distill.methods.drafting import Drafting, draft_gguf, load
from distill.util.errors import BadValue
from distill.util.machine import cores

_SMALL_BATCH = 8  # LangChain's
_UNKNOWN = 1 << 20  # how much of the answer is left


class GGUFDraft(LlamaDraftModel):
    """Makes a model the `draft_model` of a stock `llama_cpp.Llama` with `logits_all=True`.

    `draft_max` fixes the length; by default it follows the measured speed. `speculation` counts
    every step so far. `distill.Llama` is faster, and keeps no logits.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        *,
        draft_max: int | None = None,
        n_ctx: int = 4096,
        n_threads: int | None = None,
        n_gpu_layers: int = 0,
    ) -> None:
        self.model_path = str(draft_gguf(run_draft(os.fspath(model_path))))
        self.speculation = Speculation()
        self.draft_max = draft_max
        self.n_gpu_layers = n_gpu_layers
        draft = load(Path(self.model_path), gpu_layers_for("auto", n_gpu_layers))
        drafting = Drafting(None, draft, n_ctx, n_threads or cores())
        self._proposer = drafting.proposer(draft_max, branches=False)
        self._sampler = Sampler(0, 0)
        self._returned = 0.0
        self._context: list[int] = []
        self._nodes: list[Node] = []

    def __call__(self, input_ids: np.ndarray, /, **kwargs: Any) -> np.ndarray:
        waited = perf_counter() - self._returned
        caller = sys._getframe(1).f_locals.get("self")
        room = self._room(caller)
        context = input_ids.tolist()
        if not context:
            return np.empty(0, np.intc)
        new = context[len(self._context) :]
        drafted = [node.token for node in self._nodes[1 : len(new)]]
        if self._nodes and new and context[:-1] == self._context + drafted:
            self._learn(new, waited)
        else:
            self._proposer.begin(context, _UNKNOWN, self._sampler)
        began = perf_counter()
        self._context = context
        self._nodes = self._proposer.propose(context, _UNKNOWN, room, self._sampler)
        if isinstance(caller, StockLlama):  # A draft may have tokens that its target lacks.
            self._nodes = list(takewhile(lambda node: node.token < caller.n_vocab(), self._nodes))
        tokens, _ = as_batch(self._nodes)
        self._returned = perf_counter()
        self.speculation.seconds += self._returned - began
        return np.array(tokens[1:], np.intc)

    def _room(self, caller: object) -> int:
        """The stock class aborts if a step outgrows its batch, and does not say its size."""
        if not isinstance(caller, StockLlama):
            return _SMALL_BATCH - 1
        if len(caller.scores) < caller.n_ctx():
            raise BadValue("llama_cpp.Llama needs logits_all=True with a draft. Pass it that.")
        return min(caller.n_batch - 1, LONGEST_DRAFT)

    def _learn(self, chosen: list[int], seconds: float) -> None:
        """The stock class tells a draft nothing, but the next context shows what was accepted."""
        self._proposer.verified(self._nodes, seconds)
        count_step(self.speculation, self._nodes)
        for node, token in zip(self._nodes, chosen, strict=False):
            count_token(self.speculation, node.reveal(token), seconds / len(chosen))


class StockDraft(Proposer):
    """Runs any `LlamaDraftModel`, such as the stock prompt lookup, in our decoder."""

    def __init__(self, draft: Callable[[np.ndarray], np.ndarray], target: Context) -> None:
        self._draft = draft
        self._vocab = target.model.vocab_size

    def propose(self, context: list[int], left: int, room: int, sampler: Sampler) -> list[Node]:
        tokens = self._draft(np.array(context, np.intc))[: min(left - 1, room)]
        return chain(context[-1], np.clip(tokens, 0, self._vocab - 1).tolist())
