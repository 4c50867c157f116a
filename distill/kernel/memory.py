"""Reads and writes memory from compiled code, where an address is a number of bytes."""

from typing import Any

from llvmlite import ir
from numba import int64, types

from distill.kernel.language import define, inline, primitive
from distill.kernel.vectors import INT8, INT32, first, intrinsic

LINE = 64  # bytes of the cache


def nothing(*kinds: Any) -> Any:
    return types.void


@primitive(first)
def load(builder: Any, kind: Any, _: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


@primitive(nothing)
def store(builder: Any, _: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def local(kind: Any, count: int) -> Any:
    """Gives an array on the stack, of a `count` that is named or written out.

    Where every index turns out to be a constant, it lives in registers.
    """


def _type_local(kind: Any, count: Any) -> Any:
    is_known = isinstance(count, types.IntegerLiteral)
    return types.CPointer(kind.instance_type)(kind, count) if is_known else None


def _lower_local(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    pointer = context.get_value_type(signature.return_type)
    with builder.goto_entry_block():  # Numba's own way would also clear it, at every call.
        array = builder.alloca(ir.ArrayType(pointer.pointee, signature.args[1].literal_value))
        array.align = LINE
    return builder.bitcast(array, pointer)


define(local, _type_local, _lower_local)


@primitive(first)
def rest_of(builder: Any, kind: Any, array: Any, start: Any) -> Any:
    """Gives a local array from its item `start` on."""
    return builder.gep(array, [start])


@primitive(lambda *kinds: int64)
def call(builder: Any, kind: Any, address: Any, *values: Any) -> Any:
    """Calls a C function of int64 arguments."""
    function = ir.FunctionType(kind, [value.type for value in values])
    return builder.call(builder.inttoptr(address, function.as_pointer()), values)


def _prefetch(to_write: int, nearness: int) -> Any:
    def emit(builder: Any, _: Any, address: Any) -> None:
        pointer = builder.inttoptr(address, INT8.as_pointer())
        settings = map(INT32, (to_write, nearness, 1))
        intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *settings)

    return primitive(nothing)(emit)


prefetch, prefetch_far, prefetch_to_write = _prefetch(0, 3), _prefetch(0, 2), _prefetch(1, 3)


@primitive(first)
def opaque(builder: Any, kind: Any, number: Any) -> Any:
    """Gives the number back, and LLVM forgets what it knew about it."""
    return builder.asm(ir.FunctionType(kind, [kind]), "", "=r,0", [number], True)


@primitive(lambda address, amount: int64)
def atomic_add(builder: Any, kind: Any, address: Any, amount: Any) -> Any:
    """Gives the number that was there before."""
    pointer = builder.inttoptr(address, kind.as_pointer())
    return builder.atomic_rmw("add", pointer, amount, "acq_rel")


@primitive(lambda address: int64)
def atomic_load(builder: Any, kind: Any, address: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(address, kind.as_pointer()), "acquire", 8)


@inline
def least(a: int, b: int) -> int:
    """Numba's own `min` and `max` take longer to compile than a tile does."""
    return a if a < b else b


@inline
def greatest(a: int, b: int) -> int:
    return a if a > b else b


@inline
def divide_up(a: int, b: int) -> int:
    return (a + b - 1) // b
