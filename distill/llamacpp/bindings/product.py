"""Multiplies a matrix of any type by a vector, on llama.cpp's CPU threads or on one of its GPUs.

numpy has no quantised types, and its own threads would spin against llama.cpp's.
"""

import numpy as np

from distill.formats.gguf_file import Tensor
from distill.llamacpp import kernel
from distill.llamacpp.bindings.ggml import ContextParams, function
from distill.llamacpp.bindings.library import own
from distill.llamacpp.devices.gpus import Gpu
from distill.util.crowding import CROWDING
from distill.util.errors import DistillError
from distill.util.interrupts import held_back

_GRAPH_BYTES = 1 << 18
_CPU = 0


def product(matrix: Tensor, threads: int, gpu: Gpu | None) -> "Product":
    return _OnGpu(matrix, gpu) if gpu else _OnCpu(matrix, threads)


class Product:
    def __init__(self, matrix: Tensor, backend: int) -> None:
        rows, width = matrix.dims
        self._vector = np.zeros(width, np.float32)
        self._result = np.zeros(rows, np.float32)
        self._backend = backend
        self._context = function("ggml_init")(ContextParams(_GRAPH_BYTES, None, True))
        self._own(backend, "ggml_backend_free")
        self._own(self._context, "ggml_free")
        self._weights = function("ggml_new_tensor_2d")(self._context, matrix.type, width, rows)
        self._input = function("ggml_new_tensor_2d")(self._context, 0, width, 1)
        self._output = function("ggml_mul_mat")(self._context, self._weights, self._input)
        self._graph = function("ggml_new_graph")(self._context)
        function("ggml_build_forward_expand")(self._graph, self._output)

    def __call__(self, vector: np.ndarray) -> np.ndarray:
        """The result is valid until the next call."""
        self._vector[:] = vector
        self._compute()
        return self._result

    def _compute(self) -> None:
        function("ggml_backend_graph_compute")(self._backend, self._graph)

    def _own(self, handle: int, free: str) -> None:
        own(self, function(free), handle)


class _OnCpu(Product):
    def __init__(self, matrix: Tensor, threads: int) -> None:
        super().__init__(matrix, function("ggml_backend_init_by_type")(_CPU, None))
        self._threads = threads
        self._matrix = np.ascontiguousarray(matrix.data)
        self._weights.contents.data = self._matrix.ctypes.data
        self._input.contents.data = self._vector.ctypes.data
        self._output.contents.data = self._result.ctypes.data
        if (kind := kernel.in_use()) and (store := kernel.new_store(kind)):
            self._weights.contents.name = b"matrix.weight"
            self._workspace = kernel.Workspace(store, threads)
            with held_back():
                self._workspace.take_over(self._output)

    def _compute(self) -> None:
        with CROWDING.threads(self._threads) as threads:
            function("ggml_backend_cpu_set_n_threads")(self._backend, threads)
            super()._compute()


class _OnGpu(Product):
    def __init__(self, matrix: Tensor, gpu: Gpu) -> None:
        fix = "Use --draft-gpu-layers 0."
        if not (backend := function("ggml_backend_dev_init")(gpu.handle, None)):
            raise DistillError(f"llama.cpp can't open {gpu.name}. {fix}")
        super().__init__(matrix, backend)
        if not function("ggml_backend_supports_op")(backend, self._output):
            raise DistillError(f"{gpu.name} can't multiply {matrix.type.name} weights. {fix}")
        if not (buffer := function("ggml_backend_alloc_ctx_tensors")(self._context, backend)):
            raise DistillError(f"{gpu.name} has no room for the draft. {fix}")
        self._own(buffer, "ggml_backend_buffer_free")
        self._copy("set", self._weights, np.ascontiguousarray(matrix.data))

    def _compute(self) -> None:
        self._copy("set", self._input, self._vector)
        super()._compute()
        self._copy("get", self._output, self._result)

    def _copy(self, way: str, tensor: object, array: np.ndarray) -> None:
        function(f"ggml_backend_tensor_{way}")(tensor, array.ctypes.data, 0, array.nbytes)
