"""Copies what leaves a model's layers out of its graph, where llama.cpp offers no other way.

llama.cpp shows every node to one callback, a thousand times in a pass. So ours is compiled, and
hands each node on to the kernel's.
"""

import ctypes
from typing import Any

import llama_cpp
import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from distill.llamacpp.bindings import ggml

_NAME = ggml.RawTensor.name.offset
_SIZES = ggml.RawTensor.ne.offset
_OUTPUT = np.frombuffer(b"l_out-", np.uint8)  # and the layer's number

# The callback's data has these numbers, and then an address and a count of rows for each layer.
_NEXT, _NEXT_DATA, _DOWNLOAD, _WIDTH, _CAPACITY, _DEPTH, _LAYERS = range(7)


class LayerOutputs:
    """Takes over the callback in `params`, which must not have made a context yet."""

    def __init__(self, params: llama_cpp.llama_context_params, width: int, depth: int) -> None:
        self._data = np.zeros(_LAYERS + 2 * depth, np.int64)
        self._data[:_LAYERS] = (
            _address(params.cb_eval),
            _address(params.cb_eval_user_data),
            _address(ggml.function("ggml_backend_tensor_get")),
            width,
            params.n_batch,
            depth,
        )
        self._addresses, self._counts = self._data[_LAYERS:].reshape(2, depth)
        self._rows: dict[int, np.ndarray] = {}
        params.cb_eval = llama_cpp.ggml_backend_sched_eval_callback(_show.address)
        params.cb_eval_user_data = ctypes.c_void_p(self._data.ctypes.data)

    def watch(self, layer: int) -> None:
        self._rows[layer] = np.zeros(self._data[[_CAPACITY, _WIDTH]], np.float32)
        self._addresses[layer] = self._rows[layer].ctypes.data

    def clear(self) -> None:
        self._counts[:] = 0

    def rows(self, layer: int) -> np.ndarray:
        """Gives those that it has seen since it was cleared."""
        return self._rows[layer][: self._counts[layer]]


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    return numba.types.voidptr(numba.int64), emit


@intrinsic
def _call(_: Any, address: Any, arguments: Any) -> Any:
    """Calls a C function of integers, and drops its result."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = [builder.extract_value(values[1], n) for n in range(len(arguments))]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in given])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), given)

    return numba.types.void(numba.int64, arguments), emit


@numba.njit(cache=True)
def _layer_left(node: int) -> int:
    """Gives the layer whose output it is, or else -1."""
    name = numba.carray(_pointer(node + _NAME), 64, np.uint8)
    at = layer = 0
    while at < len(_OUTPUT) and name[at] == _OUTPUT[at]:
        at += 1
    while at >= len(_OUTPUT) and ord("0") <= name[at] <= ord("9"):
        layer = 10 * layer + int(name[at]) - ord("0")
        at += 1
    return layer if at > len(_OUTPUT) and not name[at] else -1


@numba.cfunc("boolean(int64, boolean, int64)", cache=True)
def _show(node: int, asking: bool, address: int) -> bool:
    """Asked, it says whether it wants the node's result. Shown that, it says to go on."""
    depth = numba.carray(_pointer(address), _LAYERS, np.int64)[_DEPTH]
    data = numba.carray(_pointer(address), _LAYERS + 2 * depth, np.int64)
    if asking and data[_NEXT]:
        _call(data[_NEXT], (node, 1, data[_NEXT_DATA]))
    layer = _layer_left(node)
    if not (0 <= layer < depth and data[_LAYERS + layer]):
        return False
    width, rows, streams = numba.carray(_pointer(node + _SIZES), 3, np.int64)
    seen = data[_LAYERS + depth + layer]
    if asking:
        return width == data[_WIDTH] and streams == 1 and seen + rows <= data[_CAPACITY]
    _call(data[_DOWNLOAD], (node, data[_LAYERS + layer] + 4 * width * seen, 0, 4 * width * rows))
    data[_LAYERS + depth + layer] += rows
    return True
