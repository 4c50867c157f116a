"""The quantisation types: for each, a function that unpacks it and a row of `TYPES`."""

from numba import uint8

from distill.kernel import codebooks
from distill.kernel.blocks import (
    ONES,
    Four,
    Type,
    bits,
    factored,
    field,
    half,
    nibbles,
    plain,
    scale_after,
    spread_bits,
    word,
)
from distill.kernel.instructions import BYTE_OFFSET, levels
from distill.kernel.language import inline
from distill.kernel.memory import load
from distill.kernel.vectors import (
    ROWS,
    RowInts,
    Vector,
    VectorOf,
    as_floats,
    as_ints,
    from_bits,
    shift_signed,
    splat,
)

_RowBytes = VectorOf(uint8, ROWS)
_IQ4 = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_iq4_levels = levels([BYTE_OFFSET + level for level in _IQ4])
# These are doubled to make them whole.
_fp4_levels = levels([12 + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)])


@inline
def _shifted(values: Vector, scales: Vector) -> Four:
    return Four(values, half(scales, 0), splat(RowInts, 1), half(scales, 1), splat(RowInts, -1))


@inline
def q4_0(block: int, part: int, k: int) -> Four:
    return plain(nibbles(block, 0, k), scale_after(block, 4))


@inline
def q4_1(block: int, part: int, k: int) -> Four:
    return _shifted(nibbles(block, 1, k), word(block, 0))


@inline
def q5_0(block: int, part: int, k: int) -> Four:
    values = nibbles(block, 1, k) | spread_bits(word(block, 0), 4 * k, 4)
    return plain(values, scale_after(block, 5))


@inline
def q5_1(block: int, part: int, k: int) -> Four:
    return _shifted(nibbles(block, 2, k) | spread_bits(word(block, 1), 4 * k, 4), word(block, 0))


@inline
def q8_0(block: int, part: int, k: int) -> Four:
    return plain(word(block, k) ^ ONES * BYTE_OFFSET, scale_after(block, 8))


@inline
def q2_k(block: int, part: int, k: int) -> Four:
    values = bits(word(block, 4 + part // 4 * 8 + k), part % 4 * 2, 2, 0)
    scales, both = word(block, 20), word(block, part // 2) >> part % 2 * 16 + k // 4 * 8
    return Four(values, half(scales, 0), field(both, 0, 4), half(scales, 1), field(both, 4, 4))


@inline
def q3_k(block: int, part: int, k: int) -> Four:
    values = bits(word(block, 8 + part // 4 * 8 + k), part % 4 * 2, 2, 0)
    values |= bits(word(block, k), part, 1, 2)
    factors = bits(word(block, 24 + part // 2 % 2), part // 4 * 4, 4, 0)
    factors |= bits(word(block, 26), part // 2 * 2, 2, 4)
    factor = field(factors, part % 2 * 16 + k // 4 * 8, 8) - 32
    return factored(values, scale_after(block, 27), factor)


@inline
def _six_bit_scales(values: Vector, block: int, part: int) -> Four:
    """Q4_K and Q5_K start alike: two scales, then six bits for each factor and each minimum."""
    scales, factors, minimums = word(block, 0), word(block, 1), word(block, 2)
    if part >= 4:
        factors = bits(word(block, 3), 0, 4, 0) | bits(factors, 6, 2, 4)
        minimums = bits(word(block, 3), 4, 4, 0) | bits(minimums, 6, 2, 4)
    factor, minimum = field(factors, part % 4 * 8, 6), field(minimums, part % 4 * 8, 6)
    return Four(values, half(scales, 0), factor, half(scales, 1), minimum)


@inline
def q4_k(block: int, part: int, k: int) -> Four:
    values = bits(word(block, 4 + part // 2 * 8 + k), part % 2 * 4, 4, 0)
    return _six_bit_scales(values, block, part)


@inline
def q5_k(block: int, part: int, k: int) -> Four:
    values = bits(word(block, 12 + part // 2 * 8 + k), part % 2 * 4, 4, 0)
    return _six_bit_scales(values | bits(word(block, 4 + k), part, 1, 4), block, part)


@inline
def q6_k(block: int, part: int, k: int) -> Four:
    values = bits(word(block, part // 4 * 16 + part % 2 * 8 + k), part % 4 // 2 * 4, 4, 0)
    values |= bits(word(block, 32 + part // 4 * 8 + k), part % 4 * 2, 2, 4)
    factor = shift_signed(word(block, 48 + part // 2) << 24 - part % 2 * 16 - k // 4 * 8, 24)
    return factored(values, scale_after(block, 52), factor)


@inline
def iq4_nl(block: int, part: int, k: int) -> Four:
    return plain(_iq4_levels(nibbles(block, 0, k)), scale_after(block, 4))


@inline
def iq4_xs(block: int, part: int, k: int) -> Four:
    factor = field(word(block, 1), 4 * part, 4) | field(word(block, 0), 16 + 2 * part, 2) << 4
    scale = half(word(block, 0), 0) * as_floats(factor - 32)
    return plain(_iq4_levels(nibbles(block, 2 + 4 * part, k)), scale)


@inline
def mxfp4(block: int, part: int, k: int) -> Four:
    exponent = as_ints(load(_RowBytes, block + 16 * ROWS))
    return plain(_fp4_levels(nibbles(block, 0, k)), from_bits(exponent << 23) * 0.5)


TYPES = {
    "Q4_0": Type(q4_0, 32, 18, offset=8),
    "Q4_1": Type(q4_1, 32, 20, has_minimum=True),
    "Q5_0": Type(q5_0, 32, 22, offset=16),
    "Q5_1": Type(q5_1, 32, 24, spans=2, has_minimum=True),
    "Q8_0": Type(q8_0, 32, 34, offset=BYTE_OFFSET, wide=True),
    "Q2_K": Type(q2_k, 256, 84, spans=2, run=4, has_minimum=True),
    "Q3_K": Type(q3_k, 256, 110, spans=2, run=4, offset=4, scale_is_last=True),
    "Q4_K": Type(q4_k, 256, 144, run=4, has_minimum=True),
    "Q5_K": Type(q5_k, 256, 176, spans=2, run=4, has_minimum=True),
    "Q6_K": Type(q6_k, 256, 210, spans=2, run=2, offset=32, scale_is_last=True),
    "IQ4_NL": Type(iq4_nl, 32, 18, offset=BYTE_OFFSET, wide=True),
    "IQ4_XS": Type(iq4_xs, 256, 136, offset=BYTE_OFFSET, wide=True),
    "MXFP4": Type(mxfp4, 32, 17, offset=12),
    **codebooks.TYPES,
}
