"""Turns a query's scores into weights, and starts its sums.

The sums start at an origin so large that they never leave its power of two, so each fused
multiply-add rounds its term to the same grid. Only a tie would round by what came before, and a
weight whose last bit is set can't make one.
"""

from numba import float32, float64

from distill.kernel.attention.items import is_seen, mask_at
from distill.kernel.language import inline, unrolled
from distill.kernel.memory import load, store
from distill.kernel.records import Record
from distill.kernel.tensors import parameters_of, tensor
from distill.kernel.vectors import (
    LANES,
    Floats,
    Ints,
    Shorts,
    Vector,
    VectorOf,
    above,
    as_doubles,
    as_floats,
    bits_of,
    fma,
    from_bits,
    from_halves,
    lane,
    larger,
    largest_lane,
    rounded,
    splat,
)

_Doubles = VectorOf(float64, LANES)
_UNIT = 1 << 30  # Weights are added up as whole numbers of its inverse, which is exact.
_SIGN, _EXPONENT = -(1 << 31), 0xFF << 23


@inline
def _power_of_two(x: Vector) -> Vector:
    """For x of at most zero. It gives zero where the result would be too small to matter."""
    powers = larger(-64, x)
    whole = rounded(powers)
    rest = (powers - as_floats(whole)) * 0.69314718
    series = fma(fma(fma(1 / 720, rest, 1 / 120), rest, 1 / 24), rest, 1 / 6)
    series = fma(fma(fma(series, rest, 1 / 2), rest, 1), rest, 1)
    matters = above(as_floats(whole), splat(Floats, -64))
    return from_bits(bits_of(series) + (whole << 23) & matters)


@inline
def _exponential(x: Vector) -> Vector:
    return _power_of_two(x * 1.44269504)


@inline
def _capped(x: Vector, cap: float) -> Vector:
    decay = _exponential(from_bits(bits_of(x) | _SIGN) * (float32(2) / cap))
    return from_bits(bits_of(cap * (1 - decay) / (1 + decay)) | bits_of(x) & _SIGN)


@inline
def _slope(max_bias: float, head: int, heads: int) -> Vector:
    """ALiBi (arXiv 2108.12409), where the mask holds distances."""
    if max_bias <= 0:
        return splat(Floats, 1)
    power = 1
    while 2 * power <= heads:
        power *= 2
    step = head + 1.0 if head < power else head - power + 0.5
    return _power_of_two(splat(Floats, -max_bias * step / power))


@inline
def _largest(x: Vector) -> float:
    top = lane(x, 0)
    for n in unrolled(LANES):
        top = lane(x, n) if lane(x, n) > top else top
    return top


@inline
def weigh(item: Record, query: Record, reach: int) -> None:
    """No value is larger than `reach` times its cell's peak."""
    node = tensor(item.node)
    settings = parameters_of(node)
    scale, cap, weights, row = settings.scale, settings.cap, query.weights, query.mask
    slope = _slope(settings.max_bias, query.head, tensor(item.q).ne2)
    sink = load(float32, tensor(node.src4).data + 4 * query.head) if node.src4 else float32(-1e30)
    tops, peaks = splat(Floats, sink), splat(Floats, 1e-20)
    for cell in range(item.first, item.end, LANES):
        mask, scores = mask_at(item, row, cell), load(Floats, weights + 4 * cell) * scale
        scores = fma(mask, slope, _capped(scores, cap) if cap else scores)
        store(weights + 4 * cell, scores)
        tops = larger(scores, tops)
        sizes = bits_of(from_halves(load(Shorts, query.peaks + 2 * cell)))
        peaks = larger(from_bits(sizes & is_seen(mask)), peaks)
    top, totals, total = _largest(tops), splat(_Doubles, 0), 0.0
    for cell in range(item.first, item.end, LANES):
        weight = _exponential(load(Floats, weights + 4 * cell) - top)
        totals += as_doubles(rounded(weight * _UNIT))
        store(weights + 4 * cell, bits_of(weight) | above(weight, splat(Floats, 0)) & 1)
    for n in unrolled(LANES):
        total += lane(totals, n)
    query.total = total / _UNIT + lane(_exponential(splat(Floats, sink - top)), 0)
    peak = from_bits(splat(Ints, largest_lane(bits_of(peaks)))) * reach
    origin = from_bits(bits_of(float32(1.05) * query.total * peak) & _EXPONENT) * 6
    query.origin = lane(origin, 0)
    for column in range(0, item.width, LANES):
        store(query.sums + 4 * column, origin)
