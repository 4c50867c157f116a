"""Binds the few calls of ggml that llama-cpp-python does not."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from itertools import groupby
from string import digits
from typing import Any

import llama_cpp
import numpy as np

from distill.kernel import layout
from distill.llamacpp.bindings.library import prepare, symbol


def _fields(record: np.dtype) -> Iterator[tuple[str, Any]]:
    """Gives them for ctypes. Numbered ones, such as `ne0` to `ne3`, become one array."""
    for name, (first, *more) in groupby(record.names or (), lambda own: own.rstrip(digits)):
        own = record[first]
        kind = np.ctypeslib.as_ctypes_type(own) if own.kind == "i" else ctypes.c_char * own.itemsize
        yield name, kind * (1 + len(more)) if more else kind


class RawTensor(ctypes.Structure):
    """This is `struct ggml_tensor`. Its pointers are integers."""

    _fields_ = tuple(_fields(layout.TENSOR))


class ContextParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


class HeaderParams(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


_SMALL_CONTEXT = 1 << 17  # bytes, with a line of work for each of the most threads
_TENSOR = ctypes.POINTER(RawTensor)
FillTensor = ctypes.CFUNCTYPE(None, _TENSOR, c_void_p)

_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "ggml_init": (c_void_p, ContextParams),
    "ggml_free": (None, c_void_p),
    "ggml_new_tensor_2d": (_TENSOR, c_void_p, c_int, c_int64, c_int64),
    "ggml_mul_mat": (_TENSOR, c_void_p, _TENSOR, _TENSOR),
    "ggml_custom_4d": (
        c_void_p,
        *(c_void_p, c_int, c_int64, c_int64, c_int64, c_int64),
        *(c_void_p, c_int, c_void_p, c_int, c_void_p),
    ),
    "ggml_view_1d": (c_void_p, c_void_p, c_void_p, c_int64, c_size_t),
    "ggml_set_name": (c_void_p, c_void_p, c_char_p),
    "ggml_get_data": (c_void_p, c_void_p),
    "ggml_op_name": (c_char_p, c_int),
    "ggml_blck_size": (c_int64, c_int),
    "ggml_type_size": (c_size_t, c_int),
    "ggml_quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, *[c_int64] * 3, c_void_p),
    "ggml_nbytes": (c_size_t, c_void_p),
    "ggml_new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "ggml_graph_compute_with_ctx": (c_int, c_void_p, c_void_p, c_int),
    "ggml_backend_buffer_name": (c_char_p, c_void_p),
    "ggml_backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_new_graph": (c_void_p, c_void_p),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_backend_init_by_type": (c_void_p, c_int, c_char_p),
    "ggml_backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "ggml_backend_graph_compute": (c_int, c_void_p, c_void_p),
    "ggml_backend_free": (None, c_void_p),
    "ggml_backend_supports_op": (c_bool, c_void_p, _TENSOR),
    "ggml_backend_alloc_ctx_tensors": (c_void_p, c_void_p, c_void_p),
    "ggml_backend_buffer_free": (None, c_void_p),
    "ggml_backend_cpu_buffer_type": (c_void_p,),
    "ggml_backend_reg_count": (c_size_t,),
    "ggml_backend_reg_get": (c_void_p, c_size_t),
    "ggml_backend_reg_name": (c_char_p, c_void_p),
    "ggml_backend_dev_count": (c_size_t,),
    "ggml_backend_dev_get": (c_void_p, c_size_t),
    "ggml_backend_dev_type": (c_int, c_void_p),
    "ggml_backend_dev_description": (c_char_p, c_void_p),
    "ggml_backend_dev_memory": (None, c_void_p, c_void_p, c_void_p),
    "ggml_backend_dev_init": (c_void_p, c_void_p, c_char_p),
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
    return symbol(name, *_SIGNATURES[name])


@contextmanager
def custom_graph(operation: int, data: int) -> Iterator[tuple[int, int, int]]:
    """Yields a context, a graph, and its one node, which calls a C function on every thread."""
    context = function("ggml_init")(ContextParams(_SMALL_CONTEXT, None, False))
    try:
        node = function("ggml_custom_4d")(context, 0, 2, 3, 1, 1, None, 0, operation, -1, data)
        graph = function("ggml_new_graph_custom")(context, 1, False)
        function("ggml_build_forward_expand")(graph, node)
        yield context, graph, node
    finally:
        function("ggml_free")(context)


def on_threads(operation: int, data: int, threads: int) -> None:
    """Runs it as a graph, to use the threads that ggml already has."""
    with custom_graph(operation, data) as (context, graph, _):
        function("ggml_graph_compute_with_ctx")(context, graph, threads)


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
