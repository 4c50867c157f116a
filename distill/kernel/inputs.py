"""Rounds a product's inputs to eight bits.

They go by stripe of eight parts, and then by token. A token's stripe has its bytes, and then three
words for each part: a scale, and for each span what takes out an offset or a minimum.
"""

from numba import float32, int32

from distill.kernel.blocks import ONES, PART
from distill.kernel.instructions import add_dots, negated, scaled
from distill.kernel.language import inline, unrolled
from distill.kernel.memory import divide_up, load, store
from distill.kernel.vectors import (
    Ints,
    VectorOf,
    as_bytes,
    bits_of,
    from_bits,
    lane,
    larger,
    largest_lane,
    rounded,
    splat,
)

STRIPE = 8  # parts
STRIPE_BYTES = STRIPE * (PART + 12)
_Part = VectorOf(float32, PART)


@inline
def token_bytes(columns: int) -> int:
    return divide_up(columns, STRIPE * PART) * STRIPE_BYTES


@inline
def scale_at(stripe: int, part: int) -> int:
    return stripe + STRIPE * PART + 12 * part


@inline
def correction_at(stripe: int, part: int, span: int) -> int:
    return scale_at(stripe, part) + 4 + 4 * span


@inline
def _largest_size(x: int, parts: int) -> float:
    """Sizes are compared as integers, so that a NaN reaches the result."""
    sizes = bits_of(splat(_Part, 1e-30))
    for part in unrolled(parts):
        sizes = larger(sizes, bits_of(load(_Part, x + 4 * PART * part)) & 0x7FFFFFFF)
    return lane(from_bits(splat(Ints, largest_lane(sizes))), 0)


@inline
def quantise(
    spans: int, run: int, offset: int, has_minimum: bool, x: int, columns: int, to: int, tokens: int
) -> None:
    """Writes one token of a group. The first four arguments are those of the weights' type."""
    for start in range(0, columns // PART, run):
        stripe = to + start // STRIPE * tokens * STRIPE_BYTES
        size = _largest_size(x + 4 * PART * start, run)
        scale = size * float32(1 / 127)
        store(scale_at(stripe, start % STRIPE), scale)
        for part in range(start, start + run):
            fours = stripe + part % STRIPE * PART
            store(
                fours, as_bytes(rounded(load(_Part, x + 4 * PART * part) * (float32(127) / size)))
            )
            for span in unrolled(spans if offset or has_minimum else 0):
                dots, weights = splat(Ints, 0), splat(Ints, ONES * (1 if has_minimum else offset))
                for k in unrolled(8 // spans):
                    inputs = load(int32, fours + 4 * (span * 4 + k))
                    dots = add_dots(dots, weights, splat(Ints, inputs))
                place = correction_at(stripe, part % STRIPE, span)
                if has_minimum:
                    store(place, -scale * float32(lane(scaled(dots, splat(Ints, 1)), 0)))
                else:
                    store(place, lane(negated(dots), 0))
