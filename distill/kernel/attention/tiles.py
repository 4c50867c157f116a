"""Attention's two inner loops. Each takes a run of an item's queries that share a key head."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import float32, int64

from distill.kernel.attention.caches import CHUNK
from distill.kernel.attention.items import query_at
from distill.kernel.language import inline, unrolled
from distill.kernel.memory import least, load, local, rest_of, store
from distill.kernel.records import Record
from distill.kernel.vectors import LANES, REGISTERS, Floats, Vector, fma, splat, sum_each

DOT_TILE, SUM_TILE = REGISTERS // 8, 6 if REGISTERS == 32 else 3  # queries
VECTORS = 4  # of a query's sums, in a tile
_DOTS, _SUMS = DOT_TILE * LANES, SUM_TILE * VECTORS


class Runs(NamedTuple):
    """Runs of numbers in the cache. Each starts `offset` bytes after one of the `starts`."""

    read: Callable[[int, int], Vector]
    starts: Any
    offset: int
    length: int


@inline
def in_tiles(
    tile: Any, most: int, item: Record, n: int, count: int, runs: Runs, at: int, how: int
) -> None:
    """Covers the queries with tiles of `most`, then of two, then of one."""
    end = n + count
    for step in unrolled(3):
        size = most if step == 0 else 3 - step
        while (step == 0 or size < most) and n + size <= end:
            tile(size, item, n, runs, at, how)
            n += size


@inline
def dot_tile(count: int, item: Record, n: int, runs: Runs, at: int, of_values: int) -> None:
    """Writes each query's dot products with LANES runs, from `at` on in its scores or its sums."""
    across = least(8, REGISTERS // 2 // count)
    sums, some, vectors = local(Floats, _DOTS), local(Floats, _DOTS), local(int64, DOT_TILE)
    origins = local(float32, DOT_TILE)
    for q in unrolled(count):
        query = query_at(item, n + q)
        vectors[q] = query.weights + 4 * item.first if of_values else query.vector
        origins[q] = query.origin if of_values else float32(0)
    for turn in unrolled(LANES // across):
        for i in unrolled(count * across):
            some[i] = splat(Floats, origins[i // across])
        column = 0
        while True:
            for r in unrolled(across):
                numbers = runs.read(runs.starts[turn * across + r] + runs.offset, column)
                for q in unrolled(count):
                    vector = load(Floats, vectors[q] + 4 * column)
                    some[q * across + r] = fma(vector, numbers, some[q * across + r])
            column += LANES
            if column >= runs.length:
                break
        for i in unrolled(count * across):
            sums[i // across * LANES + turn * across + i % across] = some[i] - origins[i // across]
    for q in unrolled(count):
        query, totals = query_at(item, n + q), sum_each(rest_of(sums, q * LANES))
        if of_values:
            store(query.sums + 4 * at, totals + origins[q])
        else:
            store(query.weights + 4 * at, totals)


@inline
def sum_tile(count: int, item: Record, n: int, runs: Runs, cell: int, vectors: int) -> None:
    """Adds a chunk's values, by their weights, to the sums, in steps of so many `vectors`.

    Steps of one vector take only the columns that longer ones leave over.
    """
    sums, weights, outs = local(Floats, _SUMS), local(int64, SUM_TILE), local(int64, SUM_TILE)
    for q in unrolled(count):
        weights[q], outs[q] = query_at(item, n + q).weights + 4 * cell, query_at(item, n + q).sums
    whole = runs.length - runs.length % (VECTORS * LANES)
    start, end = (0, whole) if vectors > 1 else (whole, runs.length)
    for step in range(start // (vectors * LANES), end // (vectors * LANES)):
        column = step * vectors * LANES
        for i in unrolled(count * vectors):
            sums[i] = load(Floats, outs[i // vectors] + 4 * (column + i % vectors * LANES))
        for r in range(CHUNK):
            for v in unrolled(vectors):
                values = runs.read(runs.starts[r] + runs.offset, column + v * LANES)
                for q in unrolled(count):
                    weight = load(float32, weights[q] + 4 * r)
                    sums[q * vectors + v] = fma(weight, values, sums[q * vectors + v])
        for i in unrolled(count * vectors):
            store(outs[i // vectors] + 4 * (column + i % vectors * LANES), sums[i])
