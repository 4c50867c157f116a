"""These batches' rows carry vectors, beside their tokens or in place of them."""

import ctypes
import weakref
from collections.abc import Sequence

import llama_cpp
import numpy as np

from distill.llamacpp.context import Row

_FLOATS = ctypes.POINTER(ctypes.c_float)
_POSITION = llama_cpp.llama_pos * 4


class VectorBatch:
    def __init__(self, handle: llama_cpp.llama_context_p) -> None:
        batch = llama_cpp.llama_batch_ext_init(handle)
        assert batch
        self._handle = handle
        self._batch = batch
        weakref.finalize(self, llama_cpp.llama_batch_ext_free, batch).atexit = False

    def process(
        self,
        rows: Sequence[Row],
        vectors: np.ndarray,
        *,
        tokens: bool,
        encode: bool = False,
        as_state: bool = False,
    ) -> int:
        """Returns llama.cpp's status. All rows are of the first sequence.

        A multi-token head takes its vectors `as_state`, and any other as embeddings.
        """
        attach = getattr(llama_cpp, f"llama_batch_ext_set_embd_{'state' if as_state else 'token'}")
        batch = self._batch
        vectors = np.ascontiguousarray(vectors, np.float32)
        address = vectors.ctypes.data
        width = vectors.shape[1]
        assert len(vectors) == len(rows)
        llama_cpp.llama_batch_ext_clear(batch)
        for i, (token, position, _, wanted) in enumerate(rows):
            vector = llama_cpp.llama_embd(ctypes.cast(address + 4 * width * i, _FLOATS), 1, width)
            if tokens:
                llama_cpp.llama_batch_ext_add_token(batch, 0, token)
            else:
                llama_cpp.llama_batch_ext_add(batch, 0)
            if not attach(batch, i, vector):
                return -1
            axes = _POSITION(position, position, position, 0)  # M-RoPE reads all four.
            llama_cpp.llama_batch_ext_set_pos(batch, i, axes)
            llama_cpp.llama_batch_ext_set_output_logits(batch, i, wanted)
        kind = (
            llama_cpp.LLAMA_PROCESS_TYPE_ENCODE if encode else llama_cpp.LLAMA_PROCESS_TYPE_DECODE
        )
        return llama_cpp.llama_process(self._handle, kind, batch)
