"""Runs one item of attention: its scores, its weights, and then its sums."""

from typing import Any, NamedTuple

from numba import float32, int32, int64

from distill.kernel.attention.caches import CACHES, CHUNK, SIZE, Cache, Halves, find_peaks
from distill.kernel.attention.items import Plan, begin, count_alike, plan_of, query_at, stream_of
from distill.kernel.attention.tiles import (
    DOT_TILE,
    SUM_TILE,
    VECTORS,
    Runs,
    dot_tile,
    in_tiles,
    sum_tile,
)
from distill.kernel.attention.weights import weigh
from distill.kernel.language import inline
from distill.kernel.memory import LINE, greatest, load, local, prefetch, rest_of, store
from distill.kernel.records import Record
from distill.kernel.team import OPERATION, join, share_last
from distill.kernel.tensors import row_at, tensor
from distill.kernel.vectors import LANES, Floats, larger

_TWO_CHUNKS = 2 * CHUNK


class _Job(NamedTuple):
    keys: Cache
    values: Cache
    sum_values: Any  # The values lie by cell with flash attention, and by column without.
    is_flash: bool
    node: Record
    plan: Plan
    out: int
    memory: int  # this thread's own


@inline
def _advance(item: Record, cache: Record, first: int, cells: Any) -> None:
    """Keeps where the cells of the chunk at `first` lie, and then those of the next."""
    listed, stream = tensor(item.node).src5, stream_of(item, cache)
    for n in range(CHUNK):
        cells[n] = cells[CHUNK + n]
    if first + CHUNK < item.end:
        for n in range(CHUNK):
            cell = first + CHUNK + n
            if listed:
                cell = greatest(load(int32, row_at(tensor(listed), item.slice, 0, 0) + 4 * cell), 0)
            cells[CHUNK + n] = stream + cell * cache.nb1


@inline
def _prefetch_share(item: Record, cells: Any, kv_head: int, head_bytes: int) -> None:
    """Each key head's turn fetches a share of the next chunk's cells, for all of the item's heads.

    Memory gives such long runs faster than one head of each cell.
    """
    lowest = query_at(item, 0).kv_head
    heads, turn = query_at(item, item.count - 1).kv_head + 1 - lowest, kv_head - lowest
    for cell in range(CHUNK * turn // heads, CHUNK * (turn + 1) // heads):
        for byte in range(lowest * head_bytes, (lowest + heads) * head_bytes, LINE):
            prefetch(cells[CHUNK + cell] + byte)


@inline
def _score(job: _Job, item: Record) -> None:
    """Heads are the inner loop, since a cell holds all of them side by side."""
    k, v = tensor(item.k), tensor(item.v)
    keys, values = local(int64, _TWO_CHUNKS), local(int64, _TWO_CHUNKS)
    for first in range(item.first - CHUNK, item.end, CHUNK):
        _advance(item, k, first, keys)
        if job.is_flash:
            _advance(item, v, first, values)
        n = 0
        while first >= item.first and n < item.count:
            query, count = query_at(item, n), count_alike(item, n)
            _prefetch_share(item, keys, query.kv_head, k.nb2)
            for cell in range(0, CHUNK, LANES):
                runs = Runs(job.keys.read, rest_of(keys, cell), query.kv_head * k.nb2, k.ne0)
                in_tiles(dot_tile, DOT_TILE, item, n, count, runs, first + cell, 0)
            if job.is_flash:
                _prefetch_share(item, values, query.kv_head, v.nb2)
                peaks = query.peaks + 2 * first
                find_peaks(job.values.block_bytes, values, query.kv_head * v.nb2, v.ne0, peaks)
            n += count


@inline
def _sum_by_cell(cache: Cache, item: Record) -> None:
    v, values = tensor(item.v), local(int64, _TWO_CHUNKS)
    for n in range(item.count):
        weigh(item, query_at(item, n), cache.reach)
    for first in range(item.first - CHUNK, item.end, CHUNK):
        _advance(item, v, first, values)
        n = 0
        while first >= item.first and n < item.count:
            kv_head, count = query_at(item, n).kv_head, count_alike(item, n)
            _prefetch_share(item, values, kv_head, v.nb2)  # A long context has left the caches.
            runs = Runs(cache.read, values, kv_head * v.nb2, v.ne0)
            in_tiles(sum_tile, SUM_TILE, item, n, count, runs, first, VECTORS)
            if v.ne0 % (VECTORS * LANES):
                in_tiles(sum_tile, SUM_TILE, item, n, count, runs, first, 1)
            n += count


@inline
def _find_peaks_by_column(item: Record, head: int, peaks: int) -> None:
    v = tensor(item.v)
    start, end, stride = 2 * item.first, 2 * item.end, v.nb1
    for column in range(v.ne1):
        for byte in range(start, end, 2 * CHUNK):
            prefetch(head + (column + 2) * stride + byte)
            sizes = load(Halves, head + column * stride + byte) & SIZE
            store(peaks + byte, larger(load(Halves, peaks + byte), sizes) if column else sizes)


@inline
def _sum_by_column(cache: Cache, item: Record) -> None:
    v, starts, n = tensor(item.v), local(int64, LANES), 0
    while n < item.count:
        count = count_alike(item, n)
        head = stream_of(item, v) + query_at(item, n).kv_head * v.nb2
        _find_peaks_by_column(item, head, query_at(item, n).peaks)
        for own in range(n, n + count):
            weigh(item, query_at(item, own), 1)
        for column in range(0, v.ne1 if item.first < item.end else 0, LANES):
            for r in range(LANES):
                starts[r] = head + (column + r) * v.nb1
            runs = Runs(cache.read, starts, 2 * item.first, item.end - item.first)
            in_tiles(dot_tile, DOT_TILE, item, n, count, runs, column, 1)
        n += count


@inline
def _attend(job: _Job, number: int) -> None:
    item = begin(job.node, job.plan, number, job.memory)
    _score(job, item)
    job.sum_values(job.values, item)
    tokens, heads = tensor(item.q).ne1, tensor(item.q).ne2
    for n in range(item.count):
        query = query_at(item, n)
        row = (
            query.token * heads + query.head if job.is_flash else query.head * tokens + query.token
        )
        out = job.out + 4 * (item.slice * tokens * heads + row) * item.width
        share = float32(1) / query.total
        for byte in range(0, 4 * item.width, 4 * LANES):
            store(out + byte, (load(Floats, query.sums + byte) - query.origin) * share)


def entries(variant: str) -> dict[Any, Any]:
    """The variant names the types of the keys and the values, and `flash` or `plain`."""
    *names, form = variant.split("-")
    keys, values = (CACHES[name] for name in names)
    is_flash = form == "flash"
    sum_values = _sum_by_cell if is_flash else _sum_by_column

    def attend(address: int, thread: int, threads: int, workspace: int) -> None:
        me, node = join(workspace, thread, threads), tensor(address)
        if thread < me.threads:
            q, k, v, scratch = (
                tensor(node.src0),
                tensor(node.src1),
                tensor(node.src2),
                me.workspace.scratch,
            )
            plan = plan_of(q, k, v, tensor(node.src3).ne0, is_flash, me.workspace.threads)
            memory = scratch + plan.result_bytes + thread * plan.thread_bytes
            out = node.data if is_flash else scratch
            job = _Job(keys, values, sum_values, is_flash, node, plan, out, memory)
            share_last(me, q.ne3 * plan.items_per_slice, _attend, job)

    return {attend: OPERATION}
