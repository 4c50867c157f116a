"""A context is a KV cache and the calls that fill it."""

import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import llama_cpp
import numpy as np

from distill.llamacpp import amx, kernel
from distill.llamacpp.branches import Branches, lay_out
from distill.llamacpp.library import last_error, prepare
from distill.llamacpp.model import Model
from distill.llamacpp.states import States, as_rows
from distill.util.errors import DistillError
from distill.util.interrupts import held_back
from distill.util.tokens import shared_prefix

BATCH = 512
MOST_BRANCHES = 16

_ABORTED = 2
_ROWS_OF_LOGITS = 64
Row = tuple[int, int, Sequence[int], bool]  # a token, its position, its sequences, has logits


class Interrupted(Exception):
    """Whoever asked for the work no longer wants it."""


def allow_trees(params: llama_cpp.llama_context_params) -> None:
    """Each branch is a sequence, and all share one cache."""
    params.n_seq_max = MOST_BRANCHES
    params.kv_unified = True


class Context:
    """Holds `sequences` sequences of up to `size` tokens each. `tokens` mirrors the KV cache.

    A lone sequence can also take a tree of tokens. `borrowed` is a context that someone else made
    with `allow_trees`, and frees. `other` lends its model's tables to a head that lacks them.
    """

    takes_trees = True

    def __init__(
        self,
        model: Model,
        size: int,
        threads: int,
        sequences: int = 1,
        borrowed: llama_cpp.llama_context_p | None = None,
        other: "Context | None" = None,
    ) -> None:
        if not 1 <= sequences <= llama_cpp.llama_max_parallel_sequences() or size < 1:
            raise ValueError(f"no context holds {sequences} sequences of {size} tokens")
        # Beyond its trained context, a table of learned positions is read out of bounds.
        stretches = borrowed and not model.learned_positions
        self.model = model
        self.size = size if stretches else min(size, model.trained_context)
        self.tokens: list[list[int]] = [[] for _ in range(sequences)]
        # Asked before a batch, and during a long one.
        self.unwanted: Callable[[], bool] | None = None
        # A head's store would keep the tables of whichever target it met first.
        apart = other and not model.shares_weights
        store = model.store and (kernel.Store(model.store.kind) if apart else model.store)
        beside_gpu = other and other.model.gpu_layers  # It then has that GPU as a back end too.
        self.workspace = kernel.Workspace(store, threads) if store and not beside_gpu else None
        self._handle: llama_cpp.llama_context_p = borrowed or self._open(threads, other)
        self.states = States(self._handle, model, self.size)
        self.vocab_size = model.vocab_size  # of the tokens that it reads
        self._capacity: int = llama_cpp.llama_n_batch(self._handle)
        self._batch = llama_cpp.llama_batch_init(self._capacity, 0, MOST_BRANCHES)
        owned = None if borrowed else self._handle
        free = weakref.finalize(self, _free, owned, self._batch, model)
        free.atexit = False
        self._dependants: list[
            Callable[[], None]
        ] = []  # Each frees a context that relies on this one.
        if other:
            other._dependants.append(free)
        if not (memory := llama_cpp.llama_get_memory(self._handle)):
            raise DistillError(
                f"{model.name} does not generate text. Give a causal language model."
            )
        self._memory = memory
        self._tree: list[Row] = []  # the last one fed, until it is settled
        self._followed = 0
        self._branches = Branches(self._handle)

    @property
    def handle(self) -> llama_cpp.llama_context_p:
        return self._handle

    @property
    def room(self) -> int:
        """Says how many tokens the next tree may have."""
        return min(self.size - len(self.tokens[0]), self._capacity)

    @property
    def candidates(self) -> np.ndarray | None:
        """Lists in order the only tokens that have logits in the last row, unless all have."""
        return None

    def last_logits(self) -> np.ndarray:
        """Gives, as one row, what the owner of a borrowed context has just computed."""
        pointer = llama_cpp.llama_get_logits_ith(self._handle, -1)
        return self._allowed(as_rows(pointer, 1, self.model.vocab_size, owner=self))

    def feed(self, tokens: Sequence[int], outputs: int = 1) -> np.ndarray:
        """Appends to the first sequence; returns the logits after each of the last `outputs`."""
        return self.feed_each({0: tokens}, outputs)

    def feed_for_states(self, tokens: Sequence[int]) -> None:
        """Appends them, so that each has every state that is watched."""
        step = _ROWS_OF_LOGITS if self.states.needs_logits else BATCH
        for start in range(0, len(tokens), step):
            part = tokens[start : start + step]
            self.feed(part, len(part) if self.states.needs_logits else 0)

    def feed_each(self, feeds: dict[int, Sequence[int]], outputs: int = 1) -> np.ndarray:
        """Returns [len(feeds) * outputs, vocabulary], valid until the next call."""
        self.settle()
        for sequence, tokens in feeds.items():
            self._check(sequence, tokens, outputs)
        rows: list[Row] = [
            (token, len(self.tokens[sequence]) + i, (sequence,), i >= len(tokens) - outputs)
            for sequence, tokens in feeds.items()
            for i, token in enumerate(tokens)
        ]
        if len(rows) <= self._capacity:
            return self._append(rows)
        batches = (rows[i : i + self._capacity] for i in range(0, len(rows), self._capacity))
        return np.concatenate([self._append(batch).copy() for batch in batches])

    def feed_tree(self, tokens: list[int], parents: list[int]) -> np.ndarray:
        """Gives logits for every row. It keeps the root, row 0, and the rows that you `follow`."""
        self.settle()
        self._check(0, tokens, 1)
        branches, positions = lay_out(parents, len(self.tokens[0]))
        most = MOST_BRANCHES if self.takes_trees else 1
        if len(tokens) > self.room or len(branches[0]) > most or len(self.tokens) > 1:
            raise ValueError("this context can't hold the tree")
        self._branches.extend(branches[0][1:], len(self.tokens[0]))
        self._tree = list(zip(tokens, positions, branches, [True] * len(tokens), strict=True))
        self._followed = 0
        logits = self._decode(self._tree)
        self.follow(0)
        return logits

    def follow(self, row: int) -> None:
        """Keeps a child of the row that was last kept."""
        self.states.keep(slice(row, row + 1), len(self.tokens[0]))
        self.tokens[0].append(self._tree[row][0])
        self._followed = row

    def settle(self) -> None:
        """Drops what was not followed of the last tree."""
        tree = self._tree
        self._tree = []
        if not tree:
            return
        (_, start, branches, _) = tree[0]
        end = len(self.tokens[0])
        if winner := tree[self._followed][2][0]:
            self._remove(0, start)
            llama_cpp.llama_memory_seq_cp(self._memory, winner, 0, start, end)
        elif end - start < len(tree):
            self._remove(0, end)
        self._branches.trim(branches[1:])

    def rewind(self, length: int, sequence: int = 0) -> None:
        """Forgets all but the first `length` tokens."""
        self.settle()
        self._check(sequence, (), 0)
        if length < len(self.tokens[sequence]):
            self._branches.cut(length)
            self._remove(sequence, length)
            del self.tokens[sequence][length:]

    def mark(self) -> None:
        """Makes it cheap to rewind to here, as it always is with attention."""

    def resume_point(self, length: int) -> int:
        """Gives the most tokens, up to `length`, that it can rewind to without reading again."""
        return length

    def free_dependants(self) -> None:
        """Call before the owner of a borrowed context frees it."""
        while self._dependants:
            self._dependants.pop()()

    def hand_back(self) -> None:
        """Leaves only the first sequence in a borrowed cache, as its owner expects."""
        self.settle()
        self._branches.cut(0)

    def adopt(self, tokens: list[int]) -> None:
        """Takes over a borrowed cache, whose owner says that it starts with these."""
        self.hand_back()
        tokens = tokens[: llama_cpp.llama_memory_seq_pos_max(self._memory, 0) + 1]
        if self.states.layers:
            self.states.forget(shared_prefix([self.tokens[0], tokens]), len(tokens))
        self.tokens[0] = tokens
        self._remove(0, len(self.tokens[0]))

    def copy(self, source: int, sequence: int) -> None:
        """Makes `sequence` the same as `source`."""
        self._check(source, (), 0)
        self.rewind(0, sequence)
        if self.tokens[source]:
            llama_cpp.llama_memory_seq_cp(self._memory, source, sequence, -1, -1)
        self.tokens[sequence] = list(self.tokens[source])

    def _open(self, threads: int, other: "Context | None") -> llama_cpp.llama_context_p:
        model = self.model
        params = self.params = llama_cpp.llama_context_default_params()
        params.n_seq_max = len(self.tokens)
        params.n_ctx = max(self.size * params.n_seq_max, BATCH)
        params.n_batch = params.n_ubatch = BATCH
        params.n_threads = params.n_threads_batch = threads
        params.swa_full = True
        params.ctx_other = other.handle if other else None
        params.offload_kqv = params.op_offload = model.gpu_layers != 0
        params.type_k = params.type_v = model.offload.ggml_cache_type
        if self.workspace:
            self.workspace.attach(params)
        if len(self.tokens) == 1:
            if not (model.gpu_layers or self.workspace or model.offload.quantises_cache):
                params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
            self._configure(params)
        prepare()
        with held_back():
            handle = llama_cpp.llama_init_from_model(model.handle, params)
        if not handle:
            raise DistillError(
                f"llama.cpp can't make a context for {model.name}: {last_error()}. "
                "Try a smaller --context, fewer --gpu-layers or another --cache-type."
            )
        return handle

    def _configure(self, params: llama_cpp.llama_context_params) -> None:
        """Sets up a context that has one sequence."""
        allow_trees(params)

    def _undo(self) -> None:
        """Drops whatever a failed batch left in the cache."""
        for sequence, held in enumerate(self.tokens):
            llama_cpp.llama_memory_seq_rm(self._memory, sequence, len(held), -1)

    def _remove(self, sequence: int, start: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, sequence, start, -1):
            raise DistillError(f"{self.model.name} can't take back tokens. Use another model.")

    def _check(self, sequence: int, tokens: Sequence[int], outputs: int) -> None:
        if not 0 <= sequence < len(self.tokens):
            raise ValueError(f"there is no sequence {sequence}")
        if len(self.tokens[sequence]) + len(tokens) > self.size:
            raise ValueError(f"the context of {self.size} tokens is full")
        if not 0 <= outputs <= len(tokens):
            raise ValueError(f"{len(tokens)} tokens can't give {outputs} outputs")
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocab_size:
            raise ValueError("a token is outside the vocabulary")

    def _append(self, rows: list[Row]) -> np.ndarray:
        if self.unwanted and len(rows) > MOST_BRANCHES:
            with _aborting(self._handle, self.unwanted):
                logits = self._decode(rows)
        else:
            logits = self._decode(rows)
        if rows and len(self.tokens) == 1:
            self.states.keep(slice(0, len(rows)), len(self.tokens[0]))
        for token, _, (sequence,), _ in rows:
            self.tokens[sequence].append(token)
        return logits

    def _decode(self, rows: list[Row]) -> np.ndarray:
        if self.unwanted and self.unwanted():
            raise Interrupted
        self.model.watch.require_unchanged()
        self._restore_tiles()
        if rows and self.states.needs_logits:
            self.states.expect(all(row[3] for row in rows))
        try:
            with held_back():
                status = self._submit(rows) if rows else 0
            if status == _ABORTED:
                raise Interrupted
            if status:
                raise DistillError(f"llama.cpp failed to decode (status {status}): {last_error()}")
        except BaseException:  # Ctrl-C too, which arrives once the cache has the batch
            self._undo()
            raise
        if not (outputs := sum(row[3] for row in rows)):
            llama_cpp.llama_synchronize(self._handle)
            return np.empty((0, self.model.vocab_size), np.float32)
        return self._allowed(self._logits(outputs))

    def _allowed(self, logits: np.ndarray) -> np.ndarray:
        if self.model.suppressed:
            logits[:, self.model.suppressed] = -np.inf
        return logits

    def _logits(self, outputs: int) -> np.ndarray:
        pointer = llama_cpp.llama_get_logits(self._handle)
        return as_rows(pointer, outputs, self.model.vocab_size, owner=self)

    def _restore_tiles(self) -> None:
        if not self.workspace:
            amx.restore_tiles(llama_cpp.llama_n_threads_batch(self._handle))

    def _submit(self, rows: list[Row]) -> int:
        batch = self._batch
        batch.n_tokens = len(rows)
        for i, (token, position, sequences, wanted) in enumerate(rows):
            batch.token[i] = token
            batch.pos[i] = position
            batch.logits[i] = wanted
            batch.n_seq_id[i] = len(sequences)
            for j, sequence in enumerate(sequences):
                batch.seq_id[i][j] = sequence
        return llama_cpp.llama_decode(self._handle, batch)


@contextmanager
def _aborting(handle: llama_cpp.llama_context_p, unwanted: Callable[[], bool]) -> Iterator[None]:
    callback = llama_cpp.ggml_abort_callback(lambda _: unwanted())
    llama_cpp.llama_set_abort_callback(handle, callback, ctypes.c_void_p())
    try:
        yield
    finally:
        llama_cpp.llama_set_abort_callback(
            handle, llama_cpp.ggml_abort_callback(), ctypes.c_void_p()
        )


def _free(handle: llama_cpp.llama_context_p | None, batch: llama_cpp.llama_batch, _: Model) -> None:
    """Holds the model, which must outlive its context."""
    llama_cpp.llama_batch_free(batch)
    if handle:
        llama_cpp.llama_free(handle)
