"""Vectors for Numba, with the operations that LLVM has for every instruction set.

A number beside a vector stands for that number in every lane. `>>` shifts zeros in.
"""

import operator
import os
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import float32, float64, int16, int32, types
from numba.core import cgutils
from numba.extending import models, register_model

from distill.kernel.kinds import KINDS, SWITCH
from distill.kernel.language import define, primitive

KIND = os.environ.get(SWITCH, "")
LANES, REGISTERS, ROWS = (
    getattr(KINDS.get(KIND, KINDS["avx2"]), name) for name in ("lanes", "registers", "rows")
)

Vector = Any  # in annotations
INT8, INT16, INT32 = map(ir.IntType, (8, 16, 32))


class VectorOf(types.Type):
    def __init__(self, item: Any, count: int) -> None:
        self.item, self.count = item, count
        super().__init__(f"{item}x{count}")


@register_model(VectorOf)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorOf) -> None:
        item = manager.lookup(kind.item).get_value_type()
        super().__init__(manager, kind, ir.VectorType(item, kind.count))


Floats, Ints, Shorts = (VectorOf(item, LANES) for item in (float32, int32, int16))
RowFloats, RowInts, RowShorts = (VectorOf(item, ROWS) for item in (float32, int32, int16))


def first(*kinds: Any) -> Any:
    return kinds[0]


def of(item: Any) -> Callable[..., VectorOf]:
    """The result has these items, and as many as the first argument."""
    return lambda vector, *others: VectorOf(item, vector.count)


def intrinsic(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def suffix(vector: Any) -> str:
    """Names a type, as the name of an intrinsic does."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def shuffle(builder: Any, x: Any, y: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(x, y, ir.VectorType(INT32, len(lanes))(list(lanes)))


def spread(builder: Any, kind: Any, number: Any) -> Any:
    one = builder.insert_element(kind(None), number, INT32(0))
    return shuffle(builder, one, one, [0] * kind.count)


def _lanewise(emit: Any, name: Any = None) -> Any:
    """Defines a function of vectors of one type, or of numbers beside them."""

    def signature_for(*kinds: Any) -> Any:
        vectors = {kind for kind in kinds if isinstance(kind, VectorOf)}
        if len(vectors) != 1:
            return None
        (vector,) = vectors
        return vector(*(vector if kind == vector else vector.item for kind in kinds))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = context.get_value_type(signature.return_type)
        return emit(builder, *(x if x.type == kind else spread(builder, kind, x) for x in values))

    if name:
        define(name, signature_for, lower, [(VectorOf, types.Any), (types.Number, VectorOf)])
    else:
        define(emit, signature_for, lower)
    return emit


def _is_whole(x: Any) -> bool:
    return isinstance(x.type.element, ir.IntType)


def _operator(name: str, on_ints: str, on_floats: str = "") -> None:
    def emit(builder: Any, x: Any, y: Any) -> Any:
        return getattr(builder, on_ints if _is_whole(x) else on_floats)(x, y)

    for spelling in (f"__{name}__", f"__i{name}__"):
        _lanewise(emit, getattr(operator, spelling))


_operator("add", "add", "fadd")
_operator("sub", "sub", "fsub")
_operator("mul", "mul", "fmul")
_operator("truediv", "sdiv", "fdiv")
_operator("and", "and_")
_operator("or", "or_")
_operator("xor", "xor")
_operator("lshift", "shl")
_operator("rshift", "lshr")


@_lanewise
def shift_signed(builder: Any, x: Any, places: Any) -> Any:
    return builder.ashr(x, places)


@_lanewise
def fma(builder: Any, x: Any, y: Any, z: Any) -> Any:
    """No other multiply and add are fused, so that all tiles round alike."""
    return intrinsic(builder, f"llvm.fma.{suffix(x.type)}", x.type, x, y, z)


def _larger(builder: Any, x: Any, y: Any) -> Any:
    """Gives `y` where either is a NaN."""
    compare = builder.icmp_signed if _is_whole(x) else builder.fcmp_ordered
    return builder.select(compare(">", x, y), x, y)


larger = _lanewise(_larger)


@primitive(of(int32))
def above(builder: Any, kind: Any, x: Any, y: Any) -> Any:
    """Sets all bits of the lanes where the float `x` is above `y`."""
    return builder.sext(builder.fcmp_ordered(">", x, y), kind)


def splat(kind: VectorOf, number: Any) -> Vector:
    """Gives a vector with the number in every lane."""


define(
    splat,
    lambda kind, number: kind.instance_type(kind, kind.instance_type.item),
    lambda context, builder, signature, values: spread(
        builder, context.get_value_type(signature.return_type), values[1]
    ),
)


@primitive(lambda vector, n: vector.item)
def lane(builder: Any, kind: Any, vector: Any, n: Any) -> Any:
    return builder.extract_element(vector, n)


def _conversion(item: Any, instruction: str) -> Any:
    return primitive(of(item))(lambda builder, kind, x: getattr(builder, instruction)(x, kind))


as_floats = _conversion(float32, "sitofp")
as_doubles = _conversion(float64, "sitofp")
as_ints = _conversion(int32, "zext")
as_shorts = _conversion(int16, "trunc")
as_bytes = _conversion(types.int8, "trunc")
bits_of = _conversion(int32, "bitcast")
from_bits = _conversion(float32, "bitcast")


@primitive(of(float32))
def from_halves(builder: Any, kind: Any, bits: Any) -> Any:
    return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), kind.count)), kind)


@primitive(of(int32))
def rounded(builder: Any, kind: Any, x: Any) -> Any:
    return intrinsic(builder, f"llvm.lrint.{suffix(kind)}.{suffix(x.type)}", kind, x)


@primitive(lambda vector: vector.item)
def largest_lane(builder: Any, kind: Any, ints: Any) -> Any:
    return intrinsic(builder, f"llvm.vector.reduce.smax.{suffix(ints.type)}", kind, ints)


def _fold_each(combine: Callable[[Any, Any, Any], Any]) -> Any:
    """Takes as many vectors as one has lanes. Lane n of the result combines those of vector n."""

    def emit(builder: Any, kind: Any, vectors: Any) -> Any:
        count = kind.count
        level = [builder.load(builder.gep(vectors, [INT32(n)])) for n in range(count)]
        while len(level) > 1:
            # Shuffles within runs of four lanes are the cheapest, so two levels stay in those.
            if len(level) > count // 4:
                step = 1
                evens = [n + k for n in range(0, count, 4) for k in (0, 2, count, count + 2)]
            else:
                step = 4
                evens = [n + k for n in range(0, 2 * count, 8) for k in range(4)]
            sides = evens, [n + step for n in evens]
            level = [
                combine(builder, *(shuffle(builder, x, y, side) for side in sides))
                for x, y in zip(level[::2], level[1::2], strict=True)
            ]
        return level[0]

    return primitive(lambda vectors: vectors.dtype)(emit)


sum_each = _fold_each(ir.IRBuilder.fadd)
largest_each = _fold_each(_larger)
