"""Reads the types of cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import int8, int16, int32, uint8

from distill.kernel.language import inline, unrolled
from distill.kernel.memory import greatest, load, local, store
from distill.kernel.vectors import (
    LANES,
    Shorts,
    Vector,
    VectorOf,
    as_floats,
    as_ints,
    as_shorts,
    from_halves,
    larger,
    largest_each,
    splat,
)

CHUNK = 16  # cells
SIZE = 0x7FFF  # A float16's size is in these bits, and sizes order as their bits do.
Halves = VectorOf(int16, CHUNK)
_ChunkInts = VectorOf(int32, CHUNK)
_Signed, _Unsigned = VectorOf(int8, LANES), VectorOf(uint8, LANES)
_BLOCK = 32  # columns


class Cache(NamedTuple):
    read: Callable[[int, int], Vector]  # LANES numbers of a head, from a column on
    block_bytes: int = 0  # Each block starts with its scale.
    reach: int = 1  # No number is larger than so many times that scale.


@inline
def _f16(head: int, column: int) -> Vector:
    return from_halves(load(Shorts, head + 2 * column))


@inline
def _scale(block: int) -> Vector:
    return from_halves(splat(Shorts, load(int16, block)))


@inline
def _q8_0(head: int, column: int) -> Vector:
    block = head + column // _BLOCK * 34
    return as_floats(load(_Signed, block + 2 + column % _BLOCK)) * _scale(block)


@inline
def _q4_0(head: int, column: int) -> Vector:
    block = head + column // _BLOCK * 18
    both = as_ints(load(_Unsigned, block + 2 + column % 16))
    return as_floats((both >> column % _BLOCK // 16 * 4 & 15) - 8) * _scale(block)


CACHES = {"F16": Cache(_f16), "Q8_0": Cache(_q8_0, 34, 128), "Q4_0": Cache(_q4_0, 18, 8)}


@inline
def find_peaks(block_bytes: int, cells: Any, offset: int, width: int, out: int) -> None:
    """Writes the size of the largest number or scale in one head of each of a chunk's cells."""
    if block_bytes:
        for cell in range(CHUNK):
            peak = 0
            for block in range(width // _BLOCK):
                peak = greatest(
                    peak, load(int16, cells[cell] + offset + block * block_bytes) & SIZE
                )
            store(out + 2 * cell, int16(peak))
        return
    sizes, wide = local(Halves, CHUNK), local(_ChunkInts, CHUNK)
    for cell in unrolled(CHUNK):
        sizes[cell] = load(Halves, cells[cell] + offset) & SIZE
    for byte in range(offset + 2 * CHUNK, offset + 2 * width, 2 * CHUNK):
        for cell in unrolled(CHUNK):
            sizes[cell] = larger(sizes[cell], load(Halves, cells[cell] + byte) & SIZE)
    for cell in unrolled(CHUNK):
        wide[cell] = as_ints(sizes[cell])
    store(out, as_shorts(largest_each(wide)))
