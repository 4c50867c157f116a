"""A context is a KV cache, and the one call that runs a pass over some of its slots."""

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import llama_cpp
import numpy as np

from distill.llamacpp import kernel
from distill.llamacpp.bindings import amx
from distill.llamacpp.bindings.library import last_error, own, prepare
from distill.llamacpp.contexts.batch import Batch, Row
from distill.llamacpp.contexts.best import Ranking
from distill.llamacpp.contexts.branches import Branches
from distill.llamacpp.contexts.layout import BATCH, ONE, Layout
from distill.llamacpp.contexts.passes import Feed, Output
from distill.llamacpp.contexts.states import Taps, as_rows, graph_reader
from distill.llamacpp.devices.offload import moe_cache_for
from distill.llamacpp.model import Model
from distill.util.errors import CacheFull, DistillError
from distill.util.interrupts import held_back

if TYPE_CHECKING:
    from distill.llamacpp.contexts.graph import GraphReader
    from distill.llamacpp.contexts.slot import Slot

Params = llama_cpp.llama_context_params

_NO_ROOM = 1


class Context:
    """A slot holds up to `size` tokens. `adjust` has the last word on llama.cpp's parameters.

    `other` lends its model's tables to a head that lacks them. `borrowed` is a context that someone
    else made and will free, with its parameters and any reader of its graph.
    """

    def __init__(
        self,
        model: Model,
        size: int,
        threads: int,
        layout: Layout = ONE,
        *,
        other: "Context | None" = None,
        borrowed: "tuple[llama_cpp.llama_context_p, Params, GraphReader | None] | None" = None,
        adjust: Callable[["Context"], None] = lambda context: None,
    ) -> None:
        if not 1 <= layout.slots <= llama_cpp.llama_max_parallel_sequences() or size < 1:
            raise ValueError(f"no context holds {layout.slots} sequences of {size} tokens")
        self.model = model
        self.layout = layout
        self.other = other
        # Beyond its trained context, a table of learned positions is read out of bounds.
        stretches = layout.stretches and not model.learned_positions
        self.size = size if stretches else min(size, model.trained_context)
        self.cells = self.size * layout.slots
        if not layout.apart:
            self.cells = min(self.cells, size + layout.spare)
        # A head's store would keep the tables of whichever target it met first.
        apart = other and not model.shares_weights
        store = model.store and (kernel.Store(model.store.kind) if apart else model.store)
        beside_gpu = other and other.model.gpu_layers  # It then has that GPU as a back end too.
        self.workspace = kernel.Workspace(store, threads) if store and not beside_gpu else None
        self._dependants: list[Callable[[], None]] = []  # Each frees a context that relies on this.
        if borrowed:
            self.handle, self.params, graph = borrowed
        else:
            self.params = self._params(threads)
            adjust(self)
            graph = graph_reader(self.params, model.file, layout)
            self.handle = self._open()
        if not (memory := llama_cpp.llama_get_memory(self.handle)):
            raise DistillError(f"{model.name} generates no text. Give a causal language model.")
        self.memory = memory
        self.capacity: int = llama_cpp.llama_n_batch(self.handle)  # rows of a pass
        self.taps = Taps(self.handle, model, graph)
        ranked = layout.ranked_rows if model.gpu_layers else 0
        self.ranking = Ranking(self.handle, layout.slots, ranked, model.vocab_size)
        self.branches = Branches(self.handle, layout.slots)
        self._batch = Batch(self.handle)
        slides = llama_cpp.llama_model_n_swa(llama_cpp.llama_get_model(self.handle))
        self.window: int = 0 if self.params.swa_full else slides  # all that some layers keep
        self.snapshots: int = llama_cpp.llama_n_rs_seq(self.handle)  # of a recurrent state
        self.unsettled: list[weakref.ref[Slot]] = []  # These slots hold a tree.

    def run(
        self, feeds: Sequence[Feed], meanwhile: Callable[[], None] | None = None
    ) -> list[Output]:
        """Runs one pass over feeds of one kind, each for another slot.

        `meanwhile` is called as soon as a GPU has been given the pass, or a CPU has run it.
        """
        if len(feeds) == 1:
            return self._run(feeds, meanwhile)
        # llama.cpp may split a pass by sequence, and its graph's rows are then in this order.
        ordered = sorted(feeds, key=lambda feed: feed.slot.number)
        outputs = dict(zip(map(id, ordered), self._run(ordered, meanwhile), strict=True))
        return [outputs[id(feed)] for feed in feeds]

    def _run(self, feeds: Sequence[Feed], meanwhile: Callable[[], None] | None) -> list[Output]:
        self.settle()
        rows: list[Row] = []
        wanted = 0
        for feed in feeds:
            rows += feed.slot.lay_out(feed)
            wanted += feed.outputs
        if not 0 < len(rows) <= self.capacity:
            raise ValueError(f"a pass can't have {len(rows)} rows")
        self.model.watch.require_unchanged()
        try:
            self.taps.expect(all_logits=wanted == len(rows))
            self._start(rows, feeds)
        except BaseException:  # Ctrl-C too, which arrives once the cache has the batch
            for feed in feeds:
                feed.slot.undo()
            raise
        if meanwhile:
            meanwhile()
        whole = self._output(0 if feeds[0].kind.encodes else wanted, len(rows))
        outputs = []
        row = first = 0
        for feed in feeds:
            own = slice(row, row := row + len(feed.tokens))
            outputs.append(whole.part(slice(first, first := first + feed.outputs), own))
            feed.slot.took(feed, own)
        return outputs

    def _start(self, rows: list[Row], feeds: Sequence[Feed]) -> None:
        vectors = feeds[0].vectors
        if vectors is not None and len(feeds) > 1:
            vectors = np.concatenate([feed.vectors for feed in feeds if feed.vectors is not None])
        with held_back():
            if self.workspace:
                with kernel.sharing_cores(self.handle):
                    status = self._batch.process(rows, vectors, feeds[0].kind)
            else:
                amx.restore_tiles(llama_cpp.llama_n_threads_batch(self.handle))
                status = self._batch.process(rows, vectors, feeds[0].kind)
        if status:
            fault = CacheFull if status == _NO_ROOM else DistillError
            raise fault(f"llama.cpp failed to decode (status {status}): {last_error()}")

    def settle(self) -> None:
        while self.unsettled:
            if slot := self.unsettled.pop()():
                slot.settle()

    def last_logits(self) -> np.ndarray:
        """Gives the row that the owner of a borrowed context has just computed."""
        pointer = llama_cpp.llama_get_logits_ith(self.handle, -1)
        return self._allowed(as_rows(pointer, 1, self.model.vocab_size, owner=self))[0]

    def free_dependants(self) -> None:
        """Call before the owner of a borrowed context frees it."""
        while self._dependants:
            self._dependants.pop()()

    def _params(self, threads: int) -> Params:
        model = self.model
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = max(self.cells, BATCH)
        params.n_batch = params.n_ubatch = BATCH
        params.n_threads = params.n_threads_batch = threads
        params.ctx_other = self.other.handle if self.other else None
        params.offload_kqv = params.op_offload = model.gpu_layers != 0
        params.type_k = params.type_v = model.offload.ggml_cache_type
        if not self.other:  # A head's context would set a second cache aside.
            params.moe_cache_size = moe_cache_for(model.file, model.offload, model.name)
        if self.workspace:
            self.workspace.attach(params)
        # Only flash attention spares a sequence the other slots' cells.
        flash = model.gpu_layers or self.workspace or model.offload.quantises_cache
        if not flash and self.layout.slots == 1:
            params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self.layout.configure(params, model)
        return params

    def _open(self) -> llama_cpp.llama_context_p:
        prepare()
        with held_back():
            if not (handle := llama_cpp.llama_init_from_model(self.model.handle, self.params)):
                raise DistillError(
                    f"llama.cpp can't make a context for {self.model.name}: {last_error()}. "
                    "Try a smaller --context, fewer --gpu-layers, or another --cache-type or "
                    "--moe-cache."
                )
            free = own(self, _free, handle, self.model)
        if self.other:
            self.other._dependants.append(free)
        return handle

    def _output(self, count: int, rows: int) -> Output:
        size, candidates = self.model.vocab_size, None
        if not count:
            llama_cpp.llama_synchronize(self.handle)
            logits = np.empty((0, size), np.float32)
        elif self.ranking.count:
            logits, candidates = self.ranking.best(count)
        else:
            logits = as_rows(llama_cpp.llama_get_logits(self.handle), count, size, owner=self)
        return Output(self._allowed(logits, candidates), slice(0, rows), candidates)

    def _allowed(self, logits: np.ndarray, candidates: np.ndarray | None = None) -> np.ndarray:
        if banned := self.model.suppressed:
            where = (slice(None), banned) if candidates is None else np.isin(candidates, banned)
            logits[where] = -np.inf
        return logits


def _free(handle: llama_cpp.llama_context_p, _: Model) -> None:
    """Holds the model, which must outlive its context."""
    llama_cpp.llama_free(handle)
