"""Copies a quantised matrix into panels.

A panel holds ROWS rows, block by block. Within a block, each vector has one word of every row.
"""

from typing import NamedTuple

from numba import int8, int32

from distill.kernel.language import inline, unrolled
from distill.kernel.layout import PACKING
from distill.kernel.memory import LINE, divide_up, least, load, prefetch, store
from distill.kernel.records import Record, RecordOf, record
from distill.kernel.team import join, share_last
from distill.kernel.tensors import row_at, tensor
from distill.kernel.vectors import ROWS

_Packing = RecordOf(PACKING)


class _Job(NamedTuple):
    weights: Record
    panels: int
    size: int  # of a block
    scale_is_last: bool


@inline
def _pack_panel(job: _Job, panel: int) -> None:
    """A matrix's last row is repeated to fill its last panel."""
    weights, size = job.weights, job.size
    per_matrix, length = divide_up(weights.ne1, ROWS), weights.nb1
    words, rest = size // 4, size % 4
    words_at, rest_at = (0, 4 * words) if job.scale_is_last else (rest, 0)
    first = panel % per_matrix * ROWS
    rows, last = row_at(weights, first, panel // per_matrix, 0), weights.ne1 - 1 - first
    for block in range(0, length, size):
        out = job.panels + (panel * length + block) * ROWS
        for line in range(0, size * ROWS, LINE):
            prefetch(rows + (length + block) * ROWS + line)
        for lane in range(ROWS):
            own = rows + least(lane, last) * length + block
            for n in unrolled(words):
                store(out + 4 * (n * ROWS + lane), load(int32, own + words_at + 4 * n))
            for n in unrolled(rest):
                store(out + 4 * words * ROWS + rest * lane + n, load(int8, own + rest_at + n))


@inline
def pack(size: int, scale_is_last: bool, thread: int, threads: int, address: int) -> None:
    packing = record(_Packing, address)
    weights = tensor(packing.weights)
    job = _Job(weights, packing.panels, size, scale_is_last)
    panels = divide_up(weights.ne1, ROWS) * weights.ne2
    share_last(join(packing.workspace, thread, threads), panels, _pack_panel, job)
