"""Reads ggml's blocks of weights, with one row of a panel in each lane.

Packing interleaves the blocks of ROWS rows, word by word, and changes nothing else. The one or two
bytes that are left over are always the block's scale, and come last.
"""

from collections.abc import Callable
from typing import NamedTuple

from distill.kernel.language import inline
from distill.kernel.memory import load
from distill.kernel.vectors import (
    ROWS,
    RowFloats,
    RowInts,
    RowShorts,
    Vector,
    as_shorts,
    from_halves,
    splat,
)

PART = 32  # So many columns are unpacked at a time, in eight fours.
ONES = 0x01010101


class Four(NamedTuple):
    """Four columns. A weight is `scale * factor * (value - offset) - minimum_scale * minimum`."""

    values: Vector  # a byte for each column
    scale: Vector
    factor: Vector
    minimum_scale: Vector
    minimum: Vector


class Type(NamedTuple):
    """A part is one span, or two of 16 columns, and each span has its own factor and minimum.

    Without VNNI, x86 sums a span in 16 bits. So `value - offset` must stay within 16 of zero in a
    part of one span, and within 32 in a part of two. Anything larger is `wide`.
    """

    unpack: Callable[[int, int, int], Four]  # from a block, a part of it, and a four of that
    columns: int  # of a block
    size: int  # of one row's block, in bytes
    spans: int = 1
    run: int = 1  # So many parts share one scale of the inputs, and are summed as integers.
    offset: int = 0
    wide: bool = False
    has_minimum: bool = False
    scale_is_last: bool = False  # in ggml's block


@inline
def plain(values: Vector, scale: Vector) -> Four:
    return factored(values, scale, splat(RowInts, 1))


@inline
def factored(values: Vector, scale: Vector, factor: Vector) -> Four:
    return Four(values, scale, factor, splat(RowFloats, 0), splat(RowInts, 0))


@inline
def word(block: int, n: int) -> Vector:
    return load(RowInts, block + 4 * ROWS * n)


@inline
def scale_after(block: int, words: int) -> Vector:
    return from_halves(load(RowShorts, block + 4 * ROWS * words))


@inline
def half(words: Vector, which: int) -> Vector:
    return from_halves(as_shorts(words >> 16 * which))


@inline
def field(words: Vector, start: int, count: int) -> Vector:
    return words >> start & (1 << count) - 1


@inline
def bits(words: Vector, start: int, count: int, to: int) -> Vector:
    """In each byte, `count` bits move from `start` to `to`, and the rest are cleared."""
    moved = words << to - start if start < to else words >> start - to
    return moved & ONES * ((1 << count) - 1) << to


@inline
def spread_bits(words: Vector, start: int, to: int) -> Vector:
    """Gives each byte one of the four bits from `start` on, as its bit `to`."""
    return field(words, start, 4) * (0x204081 << to) & ONES << to


@inline
def nibbles(block: int, start: int, k: int) -> Vector:
    """Columns 0 to 15 are in the low nibbles of four words, and the rest above them."""
    return bits(word(block, start + k % 4), k // 4 * 4, 4, 0)
