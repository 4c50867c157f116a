"""Splits attention into items of work.

An item has queries of one sequence, with those of one key head side by side. A node's sources are
in flash attention's order: queries, keys, values, mask, sinks, and each sequence's list of cells.
"""

from typing import NamedTuple

from gguf import GGMLQuantizationType
from numba import int64

from distill.kernel.attention.caches import CHUNK
from distill.kernel.language import inline, unrolled
from distill.kernel.layout import struct
from distill.kernel.memory import divide_up, least, load
from distill.kernel.records import Record, RecordOf, address_of, record
from distill.kernel.tensors import count_rows, row_at, tensor
from distill.kernel.vectors import (
    LANES,
    Floats,
    Ints,
    Shorts,
    Vector,
    above,
    from_halves,
    largest_lane,
    splat,
)

_QUERIES, _KEY_HEADS = 48, 16  # An item has at most so many.
_F16 = int(GGMLQuantizationType.F16)
_HIDDEN = -float("inf")

# One head of one token. Queries of one key head share `peaks`: each cell's largest value's size.
Query = RecordOf(
    struct("token head kv_head mask vector weights sums peaks", origin="f4", total="f4")
)
# The queries see no cell outside `first` to `end`. They lie right after this.
_Item = RecordOf(struct("node q k v mask width slice count first end"))
_QUERY_BYTES, _ITEM_BYTES = Query.size, _Item.size
_HEAD_BYTES = -(-(_ITEM_BYTES + _QUERIES * _QUERY_BYTES) // 128) * 128


class Plan(NamedTuple):
    width: int  # of a value
    per_item: int  # queries
    items_per_slice: int
    result_bytes: int  # Without flash attention, the result waits in the scratch memory.
    thread_bytes: int  # Each thread's own come after it.


@inline
def plan_of(q: Record, k: Record, v: Record, cells: int, is_flash: bool, threads: int) -> Plan:
    queries, width = q.ne1 * q.ne2, v.ne0 if is_flash else v.ne1
    per_item = least(divide_up(queries * q.ne3, threads), least(queries, _QUERIES))
    per_item = least(per_item, queries // k.ne2 * _KEY_HEADS)
    result = 0 if is_flash else 4 * count_rows(q) * width
    own = _HEAD_BYTES + per_item * _query_bytes(width, cells)
    return Plan(width, per_item, divide_up(queries, per_item), result, own)


@inline
def _query_bytes(width: int, cells: int) -> int:
    """An odd number of lines keeps the queries' weights in different sets of the cache."""
    return (divide_up(4 * width + 6 * cells, 64) | 1) * 64


@inline
def query_at(item: Record, n: int) -> Record:
    return record(Query, address_of(item) + _ITEM_BYTES + n * _QUERY_BYTES)


@inline
def count_alike(item: Record, n: int) -> int:
    """Counts the queries from the n-th on that share its key head."""
    end = n + 1
    while end < item.count and query_at(item, end).kv_head == query_at(item, n).kv_head:
        end += 1
    return end - n


@inline
def stream_of(item: Record, cache: Record) -> int:
    return row_at(cache, 0, 0, item.slice // (tensor(item.q).ne3 // cache.ne3))


@inline
def mask_at(item: Record, row: int, cell: int) -> Vector:
    if tensor(item.mask).type == _F16:
        return from_halves(load(Shorts, row + 2 * cell))
    return load(Floats, row + 4 * cell)


@inline
def is_seen(mask: Vector) -> Vector:
    return above(mask, splat(Floats, _HIDDEN))


@inline
def _hides_chunk(item: Record, row: int, cell: int) -> bool:
    seen = splat(Ints, 0)
    for n in unrolled(CHUNK // LANES):
        seen |= is_seen(mask_at(item, row, cell + n * LANES))
    return largest_lane(seen & 1) == 0


@inline
def begin(node: Record, plan: Plan, number: int, memory: int) -> Record:
    """Lays the item out in a thread's own memory."""
    item, q, mask = record(_Item, memory), tensor(node.src0), tensor(node.src3)
    item.node, item.width = address_of(node), plan.width
    item.q, item.k, item.v, item.mask = node.src0, node.src1, node.src2, node.src3
    group, cells = q.ne2 // tensor(item.k).ne2, mask.ne0
    start = number % plan.items_per_slice * plan.per_item
    item.slice = number // plan.items_per_slice
    item.count = least(plan.per_item, q.ne1 * q.ne2 - start)
    first, end = cells, int64(0)
    for n in range(item.count):
        query = query_at(item, n)
        query.kv_head, query.token = (start + n) // group // q.ne1, (start + n) // group % q.ne1
        query.head = query.kv_head * group + (start + n) % group
        query.vector = row_at(q, query.token, query.head, item.slice)
        query.mask = row_at(mask, query.token, query.head % mask.ne2, item.slice % mask.ne3)
        query.sums = memory + _HEAD_BYTES + n * _query_bytes(plan.width, cells)
        query.weights = query.sums + 4 * plan.width
        query.peaks = query.weights + 4 * cells
        if n and query_at(item, n - 1).kv_head == query.kv_head:
            query.peaks = query_at(item, n - 1).peaks
        if n == 0 or query_at(item, n - 1).mask != query.mask:
            low, high = 0, cells
            while low < first and _hides_chunk(item, query.mask, low):
                low += CHUNK
            while high > end and _hides_chunk(item, query.mask, high - CHUNK):
                high -= CHUNK
            first, end = low, high
    item.first, item.end = first, end
    return item
