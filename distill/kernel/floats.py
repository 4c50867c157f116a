"""Multiplies F32, F16 and BF16 weights, such as the router of a mixture of experts.

llama.cpp's code is about as fast, but adds one token up in another order than it does several.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import float32, int64

from distill.kernel.groups import count_groups, entry, input_of, output_of, sort_rows
from distill.kernel.language import inline, unrolled
from distill.kernel.memory import (
    divide_up,
    greatest,
    least,
    load,
    local,
    prefetch_far,
    rest_of,
    store,
)
from distill.kernel.records import Record
from distill.kernel.team import OPERATION, join, share, share_last
from distill.kernel.tensors import row_at, tensor
from distill.kernel.vectors import (
    LANES,
    REGISTERS,
    Floats,
    Shorts,
    Vector,
    as_ints,
    fma,
    from_bits,
    from_halves,
    lane,
    splat,
    sum_each,
)

_ROWS, _TOKENS = 4, 6 if REGISTERS == 32 else 3  # of a tile
_ITEM_ROWS = 16
_TILE, _ITEM = _ROWS * _TOKENS, _ITEM_ROWS * _TOKENS
_GROUP_BYTES = 1 << 18
_STRIP = 512  # So many columns of a tile's tokens stay in the nearest cache.


class _Job(NamedTuple):
    read: Callable[[int], Vector]
    size: int  # of a weight
    node: Record
    groups: int
    items_per_group: int


@inline
def _read_f32(address: int) -> Vector:
    return load(Floats, address)


@inline
def _read_f16(address: int) -> Vector:
    return from_halves(load(Shorts, address))


@inline
def _read_bf16(address: int) -> Vector:
    return from_bits(as_ints(load(Shorts, address)) << 16)


@inline
def _tile(
    job: _Job, w: Any, x: Any, tokens: int, row: int, start: int, end: int, ahead: int, kept: Any
) -> None:
    """Adds a strip of columns to the sums of some rows and tokens, and fetches from `ahead` on."""
    sums, inputs = local(Floats, _TILE), local(Floats, _TOKENS)
    for n in unrolled(tokens * _ROWS):
        sums[n] = kept[n // _ROWS * _ITEM_ROWS + row + n % _ROWS] if start else splat(Floats, 0)
    rows, column = local(int64, _ROWS), start
    for r in unrolled(_ROWS):
        rows[r] = w[row + r]
    for fetches in unrolled(2):  # Each way has its own loop, with no branch in it.
        while column < end and fetches == (ahead != 0):
            for t in unrolled(tokens):
                inputs[t] = load(Floats, x[t] + 4 * column)
            for r in unrolled(_ROWS):
                place = rows[r] + column * job.size
                if fetches:
                    prefetch_far(place + ahead)
                weights = job.read(place)
                for t in unrolled(tokens):
                    sums[t * _ROWS + r] = fma(weights, inputs[t], sums[t * _ROWS + r])
            column += LANES
    for n in unrolled(tokens * _ROWS):
        kept[n // _ROWS * _ITEM_ROWS + row + n % _ROWS] = sums[n]


@inline
def _take_turn(job: _Job, w: Any, x: Any, tokens: int, turn: int, turns: int, sums: Any) -> None:
    """A group's tokens take turns at an item's rows, and each fetches a share of the next item."""
    weights, tiles = tensor(job.node.src0), 0
    strip = _STRIP if turns > 1 or tokens > 2 else weights.ne0
    for n in range(divide_up(weights.ne0, strip)):
        start = n * strip
        for row in range(0, _ITEM_ROWS, _ROWS):
            ahead = _ITEM_ROWS * weights.nb1 if tiles % turns == turn else 0
            _tile(job, w, x, tokens, row, start, least(start + strip, weights.ne0), ahead, sums)
            tiles += 1


@inline
def _write(sums: Any, token: int, out: int, count: int) -> None:
    for row in range(0, count, LANES):
        totals = sum_each(rest_of(sums, token * _ITEM_ROWS + row))
        if row + LANES <= count:
            store(out + 4 * row, totals)
        else:
            for n in range(count - row):
                store(out + 4 * (row + n), float32(lane(totals, n)))


@inline
def _sort(job: _Job, item: int) -> None:
    cached = _GROUP_BYTES // 4 // tensor(job.node.src0).ne0
    sort_rows(job.node, greatest(cached, 16), job.groups)


@inline
def _multiply(job: _Job, item: int) -> None:
    node, group = job.node, entry(job.groups, item // job.items_per_group)
    first = item % job.items_per_group * _ITEM_ROWS
    count, turns = least(_ITEM_ROWS, node.ne0 - first), divide_up(group.count, _TOKENS)
    w, x, sums = local(int64, _ITEM_ROWS), local(int64, _TOKENS), local(Floats, _ITEM)
    for r in range(_ITEM_ROWS):
        w[r] = row_at(tensor(node.src0), first + least(r, count - 1), group.expert, 0)
    for turn in range(turns):
        start = group.first + group.count * turn // turns
        tokens = group.first + group.count * (turn + 1) // turns - start
        for t in range(tokens):
            x[t] = input_of(node, entry(job.groups, start + t).row)
        for known in unrolled(_TOKENS):
            if tokens == known + 1:
                _take_turn(job, w, x, known + 1, turn, turns, sums)
        for t in range(tokens):
            _write(sums, t, output_of(node, entry(job.groups, start + t).row) + 4 * first, count)


def entries(name: str) -> dict[Any, Any]:
    read, size = {"F32": (_read_f32, 4), "F16": (_read_f16, 2), "BF16": (_read_bf16, 2)}[name]

    def multiply(address: int, thread: int, threads: int, workspace: int) -> None:
        me, node = join(workspace, thread, threads), tensor(address)
        if thread < me.threads:
            job = _Job(read, size, node, me.workspace.scratch, divide_up(node.ne0, _ITEM_ROWS))
            share(me, 0, 1, _sort, job)
            share_last(me, count_groups(job.groups) * job.items_per_group, _multiply, job)

    return {multiply: OPERATION}
