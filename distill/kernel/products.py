"""Multiplies quantised weights, dense or experts', by any number of tokens."""

from typing import Any, NamedTuple

from numba import float32

from distill.kernel.groups import count_groups, entry, groups_bytes, input_of, output_of, sort_rows
from distill.kernel.inputs import STRIPE_BYTES, token_bytes
from distill.kernel.language import inline, unrolled
from distill.kernel.layout import LARGEST_GROUP
from distill.kernel.memory import (
    LINE,
    call,
    divide_up,
    least,
    load,
    local,
    prefetch,
    prefetch_to_write,
    store,
)
from distill.kernel.records import Record, address_of
from distill.kernel.team import OPERATION, join, share, share_last
from distill.kernel.tensors import count_rows, parameters_of, tensor
from distill.kernel.tile import BYTES_AHEAD, SUMS
from distill.kernel.vectors import ROWS, RowFloats

_ITEM_BYTES = 1 << 14  # of weights in one item of work. Fewer would cost time in sharing.


class _Job(NamedTuple):
    node: Record
    groups: int
    inputs: int
    columns: int
    panels: int  # in one matrix
    panel_bytes: int
    panels_per_item: int
    items_per_group: int


@inline
def _sort(job: _Job, item: int) -> None:
    sort_rows(job.node, parameters_of(job.node).group, job.groups)


@inline
def _quantise(job: _Job, place: int) -> None:
    own = entry(job.groups, place)
    if own.owner >= 0:
        group = entry(job.groups, own.owner)
        to = job.inputs + group.first * token_bytes(job.columns)
        to += (place - group.first) * STRIPE_BYTES
        x = input_of(job.node, own.row)
        call(parameters_of(job.node).quantise, x, job.columns, to, group.count)


@inline
def _multiply(job: _Job, item: int) -> None:
    node, settings = job.node, parameters_of(job.node)
    group = entry(job.groups, item // job.items_per_group)
    tokens, sums = group.count, address_of(local(RowFloats, LARGEST_GROUP))
    inputs = job.inputs + group.first * token_bytes(job.columns)
    start = item % job.items_per_group * job.panels_per_item
    for panel in range(start, least(start + job.panels_per_item, job.panels)):
        for token in range(tokens):
            out = output_of(node, entry(job.groups, group.first + token).row) + panel * SUMS
            for line in unrolled(divide_up(SUMS, LINE)):
                prefetch_to_write(out + line * LINE)
        weights = settings.panels + (group.expert * job.panels + panel) * job.panel_bytes
        call(settings.tile, weights, job.columns, inputs, tokens, sums)
        rows = node.ne0 - panel * ROWS
        for token in range(tokens):
            out = output_of(node, entry(job.groups, group.first + token).row) + panel * SUMS
            if rows >= ROWS:
                store(out, load(RowFloats, sums + token * SUMS))
            else:
                for row in range(rows):
                    store(out + 4 * row, load(float32, sums + token * SUMS + 4 * row))


def multiply(address: int, thread: int, threads: int, workspace: int) -> None:
    me, node = join(workspace, thread, threads), tensor(address)
    if thread >= me.threads:
        return
    weights, settings, groups = tensor(node.src0), parameters_of(node), me.workspace.scratch
    panels, panel_bytes = divide_up(weights.ne1, ROWS), ROWS * weights.nb1
    per_item = divide_up(_ITEM_BYTES, panel_bytes)
    items = divide_up(panels, per_item)
    inputs = groups + groups_bytes(node)
    job = _Job(node, groups, inputs, weights.ne0, panels, panel_bytes, per_item, items)
    if not node.src2:  # This thread's first weights arrive while the inputs are made ready.
        start = settings.panels + items * thread // me.threads * per_item * panel_bytes
        for byte in range(0, BYTES_AHEAD, LINE):
            prefetch(start + byte)
    if not settings.inputs_are_ready:
        share(me, 0, 1, _sort, job)
        share(me, 1, count_rows(node), _quantise, job)
    share_last(me, count_groups(groups) * items, _multiply, job)


def entries(_: str) -> dict[Any, Any]:
    return {multiply: OPERATION}
