"""Lets the stock class use our drafts, and our decoder use the stock class's."""

import os
import sys
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from distill.decode.cost import Costs
from distill.decode.drafters.lookup import History, LookupDrafter
from distill.decode.drafters.model import ModelDrafter
from distill.decode.proposers import LONGEST_DRAFT, Proposal, Proposer, require_length
from distill.decode.proposers.adaptive import Adaptive
from distill.decode.proposers.controller import Controller, Step
from distill.decode.proposers.fixed import FixedLength
from distill.decode.sampling import Sampler
from distill.decode.speculation import Speculation, count_step, count_token
from distill.decode.tree import Node, as_batch, chain
from distill.engine.drafting import Drafting, open_model
from distill.engine.drafts import draft_gguf, load
from distill.engine.request import Request
from distill.formats.rundir import run_draft
from distill.llamacpp import Model, Slot
from distill.llamacpp.contexts.passes import Passes, alone, ready
from distill.llamacpp.devices.placement import gpu_layers_for
from distill.llamacpp.stock import LlamaDraftModel, StockLlama
from distill.methods import head_of
from distill.util.errors import BadValue
from distill.util.machine import cores

_SMALL_BATCH = 8  # LangChain's
_USUAL_SHARE = 0.15  # A guess takes this share of an unknown target's step.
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
        if head_of(draft.file) or not isinstance(draft, Model):
            raise BadValue(
                f"{draft.name} reads the target's hidden states, which llama_cpp.Llama can't give "
                "it. Use distill.Llama(draft_model=...)."
            )
        require_length(draft_max)
        (slot,) = open_model(draft, n_ctx, n_threads or cores())
        model = ModelDrafter(slot, slot.vocab_size)
        self._controller = Controller(partial(Costs, _USUAL_SHARE), trees=False)
        self._proposer: Proposer = Adaptive(self._controller, LookupDrafter(slot.vocab_size), model)
        if draft_max is not None:
            self._proposer = FixedLength(model, int(draft_max))
        self._step = Step([], [], 0)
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
            self._proposer.begin(context, _UNKNOWN)
            alone(self._proposer.read(context))
        began = perf_counter()
        self._context = context
        proposal = alone(self._proposer.propose(context, _UNKNOWN, room, self._sampler))
        self._step = self._controller.share_out([proposal])
        (self._nodes,) = self._step.nodes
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
        self._controller.verified(self._step, seconds)
        count_step(self.speculation, self._nodes)
        for node, token in zip(self._nodes, chosen, strict=False):
            count_token(self.speculation, node.reveal(token), seconds / len(chosen))


class StockDrafting(Drafting):
    """Runs any `LlamaDraftModel`, such as the stock prompt lookup, in our engine."""

    def __init__(self, draft: LlamaDraftModel) -> None:
        super().__init__()
        self._draft = draft

    def proposer(self, slot: Slot, request: Request, history: History | None) -> Proposer:
        return (
            Proposer() if request.draft_max == 0 else _StockProposer(self._draft, slot.vocab_size)
        )


class _StockProposer(Proposer):
    def __init__(self, draft: Callable[[np.ndarray], np.ndarray], vocab_size: int) -> None:
        self._draft = draft
        self._last = vocab_size - 1

    def propose(
        self, context: list[int], left: int, room: int, sampler: Sampler
    ) -> Passes[Proposal]:
        tokens = self._draft(np.array(context, np.intc))[: min(left - 1, room)]
        return ready(Proposal.of_all(chain(context[-1], np.clip(tokens, 0, self._last).tolist())))
