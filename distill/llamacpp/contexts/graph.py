"""Copies results out of llama.cpp's graph where it offers no other way, and can end it early.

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
_NAME_BYTES = 64

# The callback's data has these numbers, and then a record for each node that is watched.
_NEXT, _NEXT_DATA, _DOWNLOAD, _WIDTH, _CAPACITY, _WATCHED, _RECORDS = range(7)
# A record has these, and then the node's name.
_ADDRESS, _ROWS, _GOES_ON, _OWN_NAME = range(4)
_RECORD = _OWN_NAME + _NAME_BYTES // 8


class GraphReader:
    """Takes over the callback in `params`, before they make a context.

    It reads at `most` so many nodes, each with a row of this `width` for each token.
    """

    def __init__(self, params: llama_cpp.llama_context_params, width: int, most: int) -> None:
        self._data = data = np.zeros(_RECORDS + most * _RECORD, np.int64)
        data[_NEXT], data[_NEXT_DATA] = _address(params.cb_eval), _address(params.cb_eval_user_data)
        data[_DOWNLOAD] = _address(ggml.function("ggml_backend_tensor_get"))
        data[_WIDTH], data[_CAPACITY] = width, params.n_batch
        self._records = data[_RECORDS:].reshape(most, _RECORD)
        self._watched: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # its record and its rows
        params.cb_eval = llama_cpp.ggml_backend_sched_eval_callback(_show.address)
        params.cb_eval_user_data = ctypes.c_void_p(data.ctypes.data)

    def watch(self, name: str, *, is_last: bool = False) -> None:
        """Nothing is computed after a node that `is_last`."""
        rows = np.zeros(self._data[[_CAPACITY, _WIDTH]], np.float32)
        record = self._records[len(self._watched)]
        record[:_OWN_NAME] = rows.ctypes.data, 0, not is_last
        record[_OWN_NAME:] = np.frombuffer(name.encode().ljust(_NAME_BYTES, b"\0"), np.int64)
        self._watched[name] = record, rows
        self._data[_WATCHED] += 1

    def clear(self) -> None:
        self._records[:, _ROWS] = 0

    def rows(self, name: str) -> np.ndarray:
        """Gives those that it has seen since it was cleared."""
        record, rows = self._watched[name]
        return rows[: record[_ROWS]]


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
def _is_same(name: int, other: int) -> bool:
    first = numba.carray(_pointer(name), _NAME_BYTES, np.uint8)
    second = numba.carray(_pointer(other), _NAME_BYTES, np.uint8)
    at = 0
    while first[at] == second[at] != 0:
        at += 1
    return first[at] == second[at]


@numba.cfunc("boolean(int64, boolean, int64)", cache=True)
def _show(node: int, asking: bool, address: int) -> bool:
    """Asked, it says whether it wants the node's result. Shown that, it says whether to go on."""
    data = numba.carray(_pointer(address), _RECORDS, np.int64)
    if asking and data[_NEXT]:
        _call(data[_NEXT], (node, 1, data[_NEXT_DATA]))
    for number in range(data[_WATCHED]):
        start = address + 8 * (_RECORDS + number * _RECORD)
        if not _is_same(node + _NAME, start + 8 * _OWN_NAME):
            continue
        record = numba.carray(_pointer(start), _OWN_NAME, np.int64)
        width, rows, streams = numba.carray(_pointer(node + _SIZES), 3, np.int64)
        if asking:
            fits = record[_ROWS] + rows <= data[_CAPACITY]
            return width == data[_WIDTH] and streams == 1 and fits
        place = record[_ADDRESS] + 4 * width * record[_ROWS]
        _call(data[_DOWNLOAD], (node, place, 0, 4 * width * rows))
        record[_ROWS] += rows
        return record[_GOES_ON] != 0
    return False
