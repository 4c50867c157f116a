"""Hands the rows of a pass to llama.cpp."""

import ctypes
from collections.abc import Sequence

import llama_cpp
import numpy as np

from distill.llamacpp.bindings.library import own
from distill.llamacpp.contexts.passes import Kind

Row = tuple[int, int, Sequence[int], bool]  # a token, its position, its sequences, has logits

_ENCODE, _DECODE = llama_cpp.LLAMA_PROCESS_TYPE_ENCODE, llama_cpp.LLAMA_PROCESS_TYPE_DECODE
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
        """Returns llama.cpp's status. A GPU may still be at work then."""
        batch, axes = self._batch, self._axes
        llama_cpp.llama_batch_ext_clear(batch)
        numbers = vectors.tolist() if vectors is not None and kind.vectors == "row" else None
        for i, (token, position, sequences, wanted) in enumerate(rows):
            if kind.tokens:
                llama_cpp.llama_batch_ext_add_token(batch, sequences[0], token)
            elif numbers:
                llama_cpp.llama_batch_ext_add_embd_row(batch, sequences[0], numbers[i])
            else:
                llama_cpp.llama_batch_ext_add(batch, sequences[0])
            for sequence in sequences[1:]:
                llama_cpp.llama_batch_ext_add_seq(batch, i, sequence)
            axes[0] = axes[1] = axes[2] = position
            llama_cpp.llama_batch_ext_set_pos(batch, i, axes)
            if wanted:
                llama_cpp.llama_batch_ext_set_output_logits(batch, i, True)
        if vectors is not None and not numbers and not self._attach(vectors, kind):
            return _INVALID
        if kind.head != self._head:
            llama_cpp.llama_set_nextn_layer_offset(self._handle, kind.head)
            self._head = kind.head
        return llama_cpp.llama_process(self._handle, _ENCODE if kind.encodes else _DECODE, batch)

    def _attach(self, vectors: np.ndarray, kind: Kind) -> bool:
        vectors = np.ascontiguousarray(vectors, np.float32)
        attach = getattr(llama_cpp, f"llama_batch_ext_set_embd_{kind.vectors}")
        start, step = vectors.ctypes.data, vectors.strides[0]
        floats = llama_cpp.llama_embd(None, 1, vectors.shape[1])
        address = ctypes.c_void_p.from_buffer(floats)  # This is its first field.
        for row in range(len(vectors)):
            address.value = start + row * step
            if not attach(self._batch, row, floats):
                return False
        return True
