"""The few operations that differ between instruction sets.

`add_dots` adds four unsigned weights times four signed inputs to each lane. `scaled` gives each
lane's sum times a factor of up to 16 bits. `add_wide_dots` takes weights that fill their bytes,
raised by BYTE_OFFSET, and its sums need no `scaled`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from distill.kernel.language import primitive
from distill.kernel.memory import nothing
from distill.kernel.vectors import INT8, INT16, INT32, KIND, LANES, first, intrinsic, shuffle

_ARM = KIND == "neon"
_BYTES = 16 if _ARM else 4 * LANES  # of a register
_Bytes, _Shorts, _Ints = (ir.VectorType(t, 8 * _BYTES // t.width) for t in (INT8, INT16, INT32))
_X86 = {  # for registers of 32 bytes, and of 64
    "dots": ("avx512.vpdpbusd.256", "avx512.vpdpbusd.512"),
    "byte pairs": ("avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"),
    "short pairs": ("avx2.pmadd.wd", "avx512.pmaddw.d.512"),
    "look up": ("avx2.pshuf.b", "avx512.pshuf.b.512"),
}


def _x86(builder: Any, name: str, kind: Any, *values: Any) -> Any:
    return intrinsic(builder, f"llvm.x86.{_X86[name][_BYTES == 64]}", kind, *values)


def _by_register(emit: Callable[..., Any]) -> Any:
    """Makes a function of vectors of int32 from one of single registers, which hold bytes."""

    def whole(builder: Any, kind: Any, *vectors: Any) -> Any:
        results = []
        for start in range(0, kind.count, _Ints.count):
            lanes = range(start, start + _Ints.count)
            pieces = (builder.bitcast(shuffle(builder, x, x, lanes), _Bytes) for x in vectors)
            results.append(builder.bitcast(emit(builder, *pieces), _Ints))
        return (
            results[0]
            if len(results) == 1
            else shuffle(builder, results[0], results[1], range(kind.count))
        )

    return primitive(first)(whole)


def _vnni_dots(builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
    return _x86(builder, "dots", _Ints, builder.bitcast(sums, _Ints), weights, inputs)


def _neon_dots(builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
    """Both sides are signed."""
    name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
    return intrinsic(builder, name, _Ints, builder.bitcast(sums, _Ints), weights, inputs)


def _product(builder: Any, dots: Any, factors: Any) -> Any:
    return builder.mul(builder.bitcast(dots, _Ints), builder.bitcast(factors, _Ints))


def _negative(builder: Any, dots: Any) -> Any:
    return builder.neg(builder.bitcast(dots, _Ints))


def _paired_negative(builder: Any, dots: Any) -> Any:
    return builder.neg(builder.bitcast(dots, _Shorts))


def _paired_dots(builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
    """A lane holds two sums of 16 bits, which may wrap around on their way."""
    pairs = _x86(builder, "byte pairs", _Shorts, weights, inputs)
    return builder.add(builder.bitcast(sums, _Shorts), pairs)


def _paired_product(builder: Any, dots: Any, factors: Any) -> Any:
    factors = builder.bitcast(factors, _Shorts)
    twice = shuffle(builder, factors, factors, [n // 2 * 2 for n in range(_Shorts.count)])
    return _x86(builder, "short pairs", _Ints, builder.bitcast(dots, _Shorts), twice)


def _paired_wide_dots(builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
    """The instruction wants one side unsigned, so the weights' signs move to the inputs."""
    negative = builder.icmp_signed("<", weights, _Bytes(0))
    sizes, flipped = (builder.select(negative, builder.neg(x), x) for x in (weights, inputs))
    if _BYTES == 32:
        flipped = intrinsic(builder, "llvm.x86.avx2.psign.b", _Bytes, inputs, weights)
    pairs = _x86(builder, "byte pairs", _Shorts, sizes, flipped)
    fours = _x86(builder, "short pairs", _Ints, pairs, _Shorts(1))
    return builder.add(builder.bitcast(sums, _Ints), fours)


_chosen: Sequence[Callable[..., Any]]
if KIND.endswith("vnni"):
    BYTE_OFFSET, _chosen = 128, (_vnni_dots, _vnni_dots, _product, _negative)
elif _ARM:
    BYTE_OFFSET, _chosen = 0, (_neon_dots, _neon_dots, _product, _negative)
else:
    BYTE_OFFSET, _chosen = 0, (_paired_dots, _paired_wide_dots, _paired_product, _paired_negative)
add_dots, add_wide_dots, scaled, negated = map(_by_register, _chosen)


def levels(entries: Sequence[int]) -> Any:
    """Gives a function that replaces each byte, from 0 to 15, by its entry."""
    table = _Bytes([entry % 256 for entry in entries] * (_BYTES // 16))

    def look_up(builder: Any, indices: Any) -> Any:
        if _ARM:
            return intrinsic(builder, "llvm.aarch64.neon.tbl1.v16i8", _Bytes, table, indices)
        return _x86(builder, "look up", _Bytes, table, indices)

    return _by_register(look_up)


@primitive(nothing)
def relax(builder: Any, _: Any) -> None:
    """Tells the core that this thread only waits."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "yield" if _ARM else "pause", "", [], True)
