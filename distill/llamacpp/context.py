"""A KV cache and the calls that fill it."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

import llama_cpp
import numpy as np

from distill.errors import DistillError
from distill.llamacpp.library import last_error, prepare
from distill.llamacpp.model import Model

BATCH = 512


class Context:
    """`sequences` independent sequences of up to `size` tokens. `tokens` mirrors the KV cache."""

    def __init__(self, model: Model, size: int, threads: int, sequences: int = 1) -> None:
        if not 1 <= sequences <= llama_cpp.llama_max_parallel_sequences() or size < 1:
            raise ValueError(f"no context holds {sequences} sequences of {size} tokens")
        # Beyond its trained context, a table of learned positions is read out of bounds.
        self.model, self.size = model, min(size, model.trained_context)
        self.tokens: list[list[int]] = [[] for _ in range(sequences)]
        params = llama_cpp.llama_context_default_params()
        params.n_ctx, params.n_seq_max = max(self.size * sequences, BATCH), sequences
        params.n_batch = params.n_ubatch = BATCH
        params.n_threads = params.n_threads_batch = threads
        params.swa_full = True
        params.offload_kqv = params.op_offload = model.gpu_layers != 0
        prepare()
        handle = llama_cpp.llama_init_from_model(model.handle, params)
        if not handle:
            raise DistillError(
                f"llama.cpp can't make a context for {model.name}: {last_error()}. "
                "Try a smaller --context or fewer --gpu-layers."
            )
        memory = llama_cpp.llama_get_memory(handle)
        self._handle, self._batch = handle, llama_cpp.llama_batch_init(BATCH, 0, 1)
        weakref.finalize(self, _free, handle, self._batch, model).atexit = False
        if not memory:
            raise DistillError(
                f"{model.name} does not generate text. Give a causal language model."
            )
        self._memory = memory

    def feed(self, tokens: Sequence[int], outputs: int = 1) -> np.ndarray:
        """Appends to the first sequence; returns the logits after each of the last `outputs`."""
        return self.feed_each({0: tokens}, outputs)

    def feed_each(self, feeds: dict[int, Sequence[int]], outputs: int = 1) -> np.ndarray:
        """Returns [len(feeds) * outputs, vocabulary], valid until the next call."""
        for sequence, tokens in feeds.items():
            self._check(sequence, tokens, outputs)
        rows = [
            (sequence, token, index >= len(tokens) - outputs)
            for sequence, tokens in feeds.items()
            for index, token in enumerate(tokens)
        ]
        if len(rows) <= BATCH:
            return self._decode(rows)
        starts = range(0, len(rows), BATCH)
        return np.concatenate([self._decode(rows[i : i + BATCH]).copy() for i in starts])

    def rewind(self, length: int, sequence: int = 0) -> None:
        """Forgets all but the first `length` tokens."""
        self._check(sequence, (), 0)
        if length < len(self.tokens[sequence]):
            if not llama_cpp.llama_memory_seq_rm(self._memory, sequence, length, -1):
                raise DistillError(f"{self.model.name} can't roll back. Use an attention model.")
            del self.tokens[sequence][length:]

    def copy(self, source: int, sequence: int) -> None:
        """Makes `sequence` the same as `source`."""
        self._check(source, (), 0)
        self.rewind(0, sequence)
        if self.tokens[source]:
            llama_cpp.llama_memory_seq_cp(self._memory, source, sequence, -1, -1)
        self.tokens[sequence] = list(self.tokens[source])

    def _check(self, sequence: int, tokens: Sequence[int], outputs: int) -> None:
        if not 0 <= sequence < len(self.tokens):
            raise ValueError(f"there is no sequence {sequence}")
        if len(self.tokens[sequence]) + len(tokens) > self.size:
            raise ValueError(f"the context of {self.size} tokens is full")
        if not 0 <= outputs <= len(tokens):
            raise ValueError(f"{len(tokens)} tokens can't give {outputs} outputs")
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.model.vocab_size:
            raise ValueError("a token is outside the vocabulary")

    def _decode(self, rows: list[tuple[int, int, bool]]) -> np.ndarray:
        batch, outputs = self._batch, 0
        batch.n_tokens = len(rows)
        before = {sequence: len(self.tokens[sequence]) for sequence, _, _ in rows}
        for i, (sequence, token, wanted) in enumerate(rows):
            batch.token[i], batch.pos[i], batch.logits[i] = (
                token,
                len(self.tokens[sequence]),
                wanted,
            )
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
            self.tokens[sequence].append(token)
            outputs += wanted
        if rows and (status := llama_cpp.llama_decode(self._handle, batch)):
            for sequence, length in before.items():
                self.rewind(length, sequence)
            raise DistillError(f"llama.cpp failed to decode (status {status}): {last_error()}")
        if not outputs:
            llama_cpp.llama_synchronize(self._handle)
            return np.empty((0, self.model.vocab_size), np.float32)
        floats = ctypes.c_float * (outputs * self.model.vocab_size)
        logits: Any = floats.from_address(
            ctypes.addressof(llama_cpp.llama_get_logits(self._handle).contents)
        )
        logits.owner = self  # the memory is the context's, so the array must keep it alive
        return np.frombuffer(logits, np.float32).reshape(outputs, -1)


def _free(handle: llama_cpp.llama_context_p, batch: llama_cpp.llama_batch, _: Model) -> None:
    """Holds the model, which must outlive its context."""
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(handle)
