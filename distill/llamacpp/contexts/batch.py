"""Hands the rows of a pass to llama.cpp."""

import ctypes
from collections.abc import Sequence

import llama_cpp
import numpy as np

from distill.llamacpp.bindings.library import own
from distill.llamacpp.contexts.passes import Kind

Row = tuple[int, int, Sequence[int], bool]  # a token, its position, its sequences, has logits

_FLOATS = ctypes.POINTER(ctypes.c_float)
_INVALID = -1


class Batch:
    def __init__(self, handle: llama_cpp.llama_context_p) -> None:
        batch = llama_cpp.llama_batch_ext_init(handle)
        assert batch
        self._handle = handle
        self._batch = batch
        self._axes = (llama_cpp.llama_pos * 4)()  # M-RoPE reads all four.
        self._head = 0
        own(self, llama_cpp.llama_batch_ext_free, batch)

    def process(self, rows: Sequence[Row], vectors: np.ndarray | None, kind: Kind) -> int:
        """Returns llama.cpp's status."""
        batch = self._batch
        llama_cpp.llama_batch_ext_clear(batch)
        for i, (token, position, sequences, wanted) in enumerate(rows):
            if kind.tokens:
                llama_cpp.llama_batch_ext_add_token(batch, sequences[0], token)
            else:
                llama_cpp.llama_batch_ext_add(batch, sequences[0])
            for sequence in sequences[1:]:
                llama_cpp.llama_batch_ext_add_seq(batch, i, sequence)
            if vectors is not None and not self._attach(i, vectors[i], kind):
                return _INVALID
            self._axes[:3] = [position] * 3
            llama_cpp.llama_batch_ext_set_pos(batch, i, self._axes)
            if wanted:
                llama_cpp.llama_batch_ext_set_output_logits(batch, i, True)
        if kind.head != self._head:
            llama_cpp.llama_set_nextn_layer_offset(self._handle, kind.head)
            self._head = kind.head
        way = "ENCODE" if kind.encodes else "DECODE"
        return llama_cpp.llama_process(
            self._handle, getattr(llama_cpp, f"LLAMA_PROCESS_TYPE_{way}"), batch
        )

    def _attach(self, row: int, vector: np.ndarray, kind: Kind) -> bool:
        vector = np.ascontiguousarray(vector, np.float32)
        floats = llama_cpp.llama_embd(ctypes.cast(vector.ctypes.data, _FLOATS), 1, len(vector))
        attach = getattr(llama_cpp, f"llama_batch_ext_set_embd_{kind.vectors}")
        return attach(self._batch, row, floats)
