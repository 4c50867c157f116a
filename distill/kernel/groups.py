"""Sorts a product's rows of input into groups that share a matrix.

A dense product has one matrix for all rows. With experts, a token has a row for each expert that it
chose. The lists lie at the start of the scratch memory, after the number of groups.
"""

from numba import float32, int32, int64

from distill.kernel.language import inline
from distill.kernel.layout import struct
from distill.kernel.memory import divide_up, load, store
from distill.kernel.records import Record, RecordOf, record
from distill.kernel.tensors import count_rows, row_at, tensor

# The n-th of these has the n-th row in sorted order, and that row's group. It also has the n-th
# group, which is a run of those places, and where the n-th expert's rows go next.
_Entry = RecordOf(
    struct(**dict.fromkeys(("row", "owner", "expert", "first", "count", "next"), "i4"))
)
_SIZE = _Entry.size


@inline
def groups_bytes(node: Record) -> int:
    return divide_up(8 + (count_rows(node) + tensor(node.src0).ne2 + 1) * _SIZE, 128) * 128


@inline
def count_groups(groups: int) -> int:
    return load(int64, groups)


@inline
def entry(groups: int, n: int) -> Record:
    return record(_Entry, groups + 8 + n * _SIZE)


@inline
def input_of(node: Record, row: int) -> int:
    x, outer = tensor(node.src1), row // node.ne1
    return row_at(x, row % node.ne1 % x.ne1, outer % node.ne2, outer // node.ne2)


@inline
def output_of(node: Record, row: int) -> int:
    return node.data + row * node.nb1


@inline
def _expert_of(node: Record, row: int) -> int:
    """A negative expert stands for none, and gives zeros."""
    if not node.src2:
        return 0
    choices = tensor(node.src2)
    return load(int32, row_at(choices, row // node.ne1, 0, 0) + row % node.ne1 * choices.nb0)


@inline
def sort_rows(node: Record, largest: int, groups: int) -> None:
    """Splits each matrix's rows evenly into groups of at most `largest`."""
    rows, experts = count_rows(node), tensor(node.src0).ne2
    for expert in range(experts):
        entry(groups, expert).next = 0
    for row in range(rows):
        entry(groups, row).owner = -1
        expert = _expert_of(node, row)
        if expert >= 0:
            entry(groups, expert).next += 1
        else:
            for column in range(node.ne0):
                store(output_of(node, row) + 4 * column, float32(0))
    start = made = 0
    for expert in range(experts):
        count = entry(groups, expert).next
        entry(groups, expert).next = start
        parts = divide_up(count, largest)
        for part in range(parts):
            first, end = start + count * part // parts, start + count * (part + 1) // parts
            group = entry(groups, made)
            group.expert, group.first, group.count = expert, first, end - first
            for place in range(first, end):
                entry(groups, place).owner = made
            made += 1
        start += count
    store(groups, made)
    for row in range(rows):
        expert = _expert_of(node, row)
        if expert >= 0:
            entry(groups, entry(groups, expert).next).row = row
            entry(groups, expert).next += 1
