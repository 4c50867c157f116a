"""Binds the few calls of ggml that llama-cpp-python does not."""

import ctypes
import weakref
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

import llama_cpp
import numpy as np

from distill.formats.gguf_file import Tensor
from distill.llamacpp import kernel
from distill.llamacpp.library import prepare
from distill.util.errors import DistillError

_GRAPH_BYTES = 1 << 18
_CPU = 0


class RawTensor(ctypes.Structure):
    """Mirrors `struct ggml_tensor`, as far as its name."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
        ("name", ctypes.c_char * 64),
    )


class ContextParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


class HeaderParams(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


_TENSOR = ctypes.POINTER(RawTensor)
FillTensor = ctypes.CFUNCTYPE(None, _TENSOR, c_void_p)

_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "ggml_init": (c_void_p, ContextParams),
    "ggml_free": (None, c_void_p),
    "ggml_new_tensor_2d": (_TENSOR, c_void_p, c_int, c_int64, c_int64),
    "ggml_mul_mat": (_TENSOR, c_void_p, _TENSOR, _TENSOR),
    "ggml_nbytes": (c_size_t, c_void_p),
    "ggml_backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_new_graph": (c_void_p, c_void_p),
    "ggml_build_forward_expand": (None, c_void_p, _TENSOR),
    "ggml_backend_init_by_type": (c_void_p, c_int, c_char_p),
    "ggml_backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "ggml_backend_graph_compute": (c_int, c_void_p, c_void_p),
    "ggml_backend_free": (None, c_void_p),
    "gguf_init_from_file": (c_void_p, c_char_p, HeaderParams),
    "gguf_free": (None, c_void_p),
    "llama_model_init_from_user": (
        c_void_p,
        *(c_void_p, FillTensor, c_void_p, llama_cpp.llama_model_params),
    ),
}


@cache
def function(name: str) -> Any:
    prepare()
    try:
        return ctypes.CFUNCTYPE(*_SIGNATURES[name])((name, llama_cpp.llama_cpp._lib))
    except AttributeError:
        raise DistillError(f"this build of llama.cpp hides {name}. Use another draft.") from None


def download(tensor: int) -> bytes:
    """Copies a tensor's bytes from whatever device holds them."""
    data = ctypes.create_string_buffer(function("ggml_nbytes")(tensor))
    function("ggml_backend_tensor_get")(tensor, data, 0, len(data))
    return data.raw


def upload(tensor: int, data: bytes) -> bool:
    """Overwrites a tensor, unless it is of another size."""
    if fits := len(data) == function("ggml_nbytes")(tensor):
        function("ggml_backend_tensor_set")(tensor, data, 0, len(data))
    return bool(fits)


class Product:
    """Multiplies a matrix of any type by a vector, on llama.cpp's CPU threads.

    numpy has no quantised types, and its own threads would spin against llama.cpp's.
    """

    def __init__(self, matrix: Tensor, threads: int) -> None:
        rows, width = matrix.dims
        self._matrix = np.ascontiguousarray(matrix.data)
        self._vector = np.zeros(width, np.float32)
        self._result = np.zeros(rows, np.float32)
        context = function("ggml_init")(ContextParams(_GRAPH_BYTES, None, True))
        self._backend = function("ggml_backend_init_by_type")(_CPU, None)
        weakref.finalize(self, function("ggml_free"), context).atexit = False
        weakref.finalize(self, function("ggml_backend_free"), self._backend).atexit = False
        function("ggml_backend_cpu_set_n_threads")(self._backend, threads)
        weights = function("ggml_new_tensor_2d")(context, matrix.type, width, rows)
        vector = function("ggml_new_tensor_2d")(context, 0, width, 1)
        result = function("ggml_mul_mat")(context, weights, vector)
        arrays = self._matrix, self._vector, self._result
        for tensor, array in zip((weights, vector, result), arrays, strict=True):
            tensor.contents.data = array.ctypes.data
        self._graph = function("ggml_new_graph")(context)
        function("ggml_build_forward_expand")(self._graph, result)
        if kind := kernel.in_use():
            weights.contents.name = b"matrix.weight"
            self._workspace = kernel.Workspace(kernel.Store(kind), threads)
            self._workspace.take_over(result)

    def __call__(self, vector: np.ndarray) -> np.ndarray:
        """The result is valid until the next call."""
        self._vector[:] = vector
        function("ggml_backend_graph_compute")(self._backend, self._graph)
        return self._result
