"""Runs one ggml operation on arrays, on our kernel or on ggml's own code."""

import ctypes
from ctypes import c_float, c_int, c_int64, c_void_p

import llama_cpp
import numpy as np
from gguf import GGMLQuantizationType as Type

from distill.llamacpp import kernel
from distill.llamacpp.bindings import ggml

TENSOR = ctypes.POINTER(ggml.RawTensor)
_TYPES = {"float32": Type.F32, "float16": Type.F16, "int32": Type.I32}


def call(name, *arguments):
    kinds = [{float: c_float, int: c_int64}.get(type(x), c_void_p) for x in arguments]
    return ctypes.CFUNCTYPE(TENSOR, *kinds)((name, llama_cpp.llama_cpp._lib))(*arguments)


class Graph:
    def __init__(self):
        self.context = ggml.function("ggml_init")(ggml.ContextParams(1 << 20, None, True))
        self._arrays = []

    def tensor(self, array, kind=None, columns=None, name=""):
        """With a `kind`, the array has each row's bytes."""
        self._arrays.append(array := np.ascontiguousarray(array))
        shape = [columns or array.shape[-1], *reversed(array.shape[:-1]), 1, 1, 1][:4]
        kind = _TYPES[array.dtype.name] if kind is None else kind
        made = call("ggml_new_tensor_4d", self.context, c_int(kind).value, *shape)
        made.contents.data, made.contents.name = array.ctypes.data, name.encode()
        return made

    def op(self, name, *arguments):
        return call(f"ggml_{name}", self.context, *arguments)

    def compute(self, node, threads, kind=None):
        """It runs twice, as a graph that llama.cpp reuses does. With a `kind`, it must be ours."""
        result = np.empty(tuple(reversed(node.contents.ne)), np.float32)
        node.contents.data, graph = (
            result.ctypes.data,
            ggml.function("ggml_new_graph")(self.context),
        )
        ggml.function("ggml_build_forward_expand")(graph, node)
        if kind:
            workspace, before = kernel.Workspace(kernel.Store(kind), threads), node.contents.op
            workspace.take_over(node)
            assert node.contents.op != before
        backend = ggml.function("ggml_backend_init_by_type")(0, None)
        ggml.function("ggml_backend_cpu_set_n_threads")(backend, threads)
        for _ in range(2):
            result[:] = 12345
            assert ggml.function("ggml_backend_graph_compute")(backend, graph) == 0
        ggml.function("ggml_backend_free")(backend)
        ggml.function("ggml_free")(self.context)
        return result
