"""Puts our operations into llama.cpp's graphs. What we can't take is left to llama.cpp."""

from typing import Any

from gguf import GGMLQuantizationType
from numba import float32, int32, int64, types, uint8

from distill.kernel.attention.caches import CHUNK
from distill.kernel.attention.items import plan_of
from distill.kernel.groups import groups_bytes
from distill.kernel.inputs import token_bytes
from distill.kernel.language import inline
from distill.kernel.layout import COMPUTED, OPERATIONS, ROUTE, ROUTES
from distill.kernel.memory import call, load, store
from distill.kernel.records import Record, RecordOf, address_of, record
from distill.kernel.team import OPERATION, Workspace, join
from distill.kernel.tensors import NAME_AT, PARAMETERS_AT, count_rows, parameters_of, tensor
from distill.kernel.vectors import LANES, Floats

_NONE, _MUL_MAT, _MUL_MAT_ID, _SOFT_MAX, _FLASH, _CUSTOM = OPERATIONS.values()
_F32, _F16 = int(GGMLQuantizationType.F32), int(GGMLQuantizationType.F16)
_Route, _ROUTE_BYTES = RecordOf(ROUTE), ROUTE.itemsize
_PROBES = 16
_WEIGHT = int.from_bytes(b".weight", "big")
_EVERY_THREAD = -1


@inline
def _route(workspace: Record, key: int, ask: int, about: int) -> Record:
    """Python fills in a route that is not in the table. A full table forgets one."""
    start = key * 0x5851F42D4C957F2D >> 40
    route = record(_Route, 0)
    for probe in range(_PROBES):
        route = record(_Route, workspace.routes + (start + probe) % ROUTES * _ROUTE_BYTES)
        if route.key == key or not route.key:
            break
    if route.key != key:
        route.key, route.operation = key, 0
        call(ask, address_of(workspace), about, address_of(route))
    return route


@inline
def _reserve(workspace: Record, size: int) -> bool:
    if size > workspace.scratch_bytes:
        call(workspace.reserve, address_of(workspace), size, 0)
    return size <= workspace.scratch_bytes


@inline
def _replace(node: Record, workspace: Record, operation: int) -> Record:
    settings = parameters_of(node)
    settings.operation, settings.tasks = operation, _EVERY_THREAD
    settings.workspace, node.op = address_of(workspace), _CUSTOM
    return settings


@inline
def _is_contiguous(source: Record) -> bool:
    return source.nb2 == source.nb1 * source.ne1 and source.nb3 == source.nb2 * source.ne2


@inline
def _is_weight(source: Record) -> bool:
    """A model's own tensor is no cache, input or adapter. One with an `extra` was repacked."""
    if source.op != _NONE or source.extra or not source.data:
        return False
    at, ending = address_of(source) + NAME_AT, 0
    while load(uint8, at):
        ending = (ending << 8 | load(uint8, at)) & (1 << 56) - 1
        at += 1
    return ending == _WEIGHT and _is_contiguous(source)


@inline
def _is_product(node: Record) -> bool:
    """Of a model's matrix, or of its experts' matrices, with rows of float32."""
    weights, x = tensor(node.src0), tensor(node.src1)
    has_hint = load(int32, address_of(node) + PARAMETERS_AT + 4) != 0
    if node.op == _MUL_MAT and (has_hint or weights.ne2 * weights.ne3 != 1):
        return False
    is_whole = node.ne0 * count_rows(node) > 0 and node.nb1 == 4 * node.ne0 and _is_contiguous(node)
    return is_whole and x.type == _F32 and x.nb0 == 4 and _is_weight(weights)


@inline
def _take_product(node: Record, workspace: Record) -> None:
    weights = tensor(node.src0)
    route = _route(workspace, weights.data, workspace.route_product, node.src0)
    inputs = count_rows(node) * token_bytes(weights.ne0) if route.panels else 0
    if not (route.operation and _reserve(workspace, groups_bytes(node) + inputs)):
        return
    settings = _replace(node, workspace, route.operation)
    settings.panels, settings.quantise, settings.tile = route.panels, route.quantise, route.tile
    settings.group = route.group
    # Nodes are shown in the order in which they will run, so we know what each will find.
    same = workspace.read_tokens == node.src1 and workspace.read_choices == node.src2
    settings.inputs_are_ready = same and workspace.read_type == weights.type
    workspace.read_tokens, workspace.read_choices = node.src1, node.src2
    workspace.read_type = weights.type


@inline
def _attention_for(
    workspace: Record, q: Record, k: Record, v: Record, mask: int, flash: bool
) -> int:
    """Gives the operation, with its memory reserved, or zero."""
    if not mask or count_rows(q) == 0 or q.type != _F32 or q.nb0 != 4 or k.ne2 != v.ne2:
        return 0
    if (k.type == _F16 and k.nb0 != 2) or (v.type == _F16 and v.nb0 != 2):
        return 0
    cells = tensor(mask).ne0
    plan = plan_of(q, k, v, cells, flash, workspace.threads)
    if k.ne0 % 16 or plan.width % 16 or cells % CHUNK:
        return 0
    form = k.type << 16 | v.type << 8 | int64(flash)  # Its complement is no matrix's address.
    operation = _route(workspace, ~form, workspace.route_attention, form).operation
    size = plan.result_bytes + workspace.threads * plan.thread_bytes
    return operation if operation and _reserve(workspace, size) else 0


@inline
def _attend(node: Record, workspace: Record, operation: int, source: Record, capped: bool) -> None:
    """`source` has the scale and the bias, and then the cap if it is `capped`."""
    at = address_of(source) + PARAMETERS_AT
    scale, max_bias = load(float32, at), load(float32, at + 4)
    cap = load(float32, at + 8) if capped else float32(0)
    settings = _replace(node, workspace, operation)
    settings.scale, settings.max_bias, settings.cap = scale, max_bias, cap
    workspace.read_tokens = 0


@inline
def _take_flash(node: Record, workspace: Record) -> None:
    q, k, v = tensor(node.src0), tensor(node.src1), tensor(node.src2)
    operation = _attention_for(workspace, q, k, v, node.src3, True)
    if operation:
        _attend(node, workspace, operation, node, True)


@inline
def _take_three(last: Record, workspace: Record) -> None:
    """Without flash attention there are three nodes: two products, and a softmax between them.

    All the work goes to the first, because the queries' memory is reused after it.
    """
    v, softmax = tensor(last.src0), tensor(last.src1)
    if softmax.op != _SOFT_MAX or tensor(softmax.src0).op != _MUL_MAT:
        return
    if not v.view_src or tensor(v.view_src).op != _NONE or v.type != _F16:  # It is no cache.
        return
    first = tensor(softmax.src0)
    q, k = tensor(first.src1), tensor(first.src0)
    operation = _attention_for(workspace, q, k, v, softmax.src1, False)
    if operation:
        first.src0, first.src1, first.src2 = first.src1, first.src0, last.src0
        first.src3, first.src4, first.src5 = softmax.src1, softmax.src2, 0
        _attend(first, workspace, operation, softmax, False)
        softmax.op = _NONE
        _replace(last, workspace, workspace.collect)


def collect(address: int, thread: int, threads: int, workspace: int) -> None:
    """Fetches the result that the first of those three nodes left in the scratch memory."""
    me, node = join(workspace, thread, threads), tensor(address)
    vectors = node.ne0 * count_rows(node) // LANES
    for n in range(vectors * thread // threads, vectors * (thread + 1) // threads):
        store(node.data + 4 * LANES * n, load(Floats, me.workspace.scratch + 4 * LANES * n))


def take_over(address: int, asking: bool, data: int) -> bool:
    """An eval callback. llama.cpp shows it every node before computing any, and no result."""
    node, workspace = tensor(address), record(Workspace, data)
    if asking and node.flags & COMPUTED:
        if node.op == _FLASH:
            _take_flash(node, workspace)
        elif (node.op == _MUL_MAT or node.op == _MUL_MAT_ID) and _is_product(node):
            _take_product(node, workspace)
        elif node.op == _MUL_MAT:
            _take_three(node, workspace)
    return False


def entries(_: str) -> dict[Any, Any]:
    return {take_over: types.boolean(int64, types.boolean, int64), collect: OPERATION}
