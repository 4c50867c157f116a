"""The text, time, memory and disk that pruning takes are estimated here, from shapes alone."""

from gguf import GGMLQuantizationType as Type

from distill.compute.work import Work
from distill.families.shape import Shape
from distill.models.weights import Weights
from distill.pruning.shapes import is_narrower

DTYPES = {Type.F32: "float32", Type.F16: "float16", Type.BF16: "bfloat16"}

_MOST_CALIBRATION = 1 << 16  # Each token takes 4 bytes of disk for every channel of every layer.


def written_type(teacher: Weights) -> Type:
    """A cut's folder has its teacher's type. A quantised teacher gives bfloat16."""
    kind = teacher.stored("0.q.weight").type
    return kind if kind in DTYPES else Type.BF16


def bytes_a_weight(teacher: Weights) -> int:
    """Weights that have not been fetched are taken to have 16 bits."""
    return 4 if not teacher.missing_bytes and written_type(teacher) == Type.F32 else 2


def pruning_work(teacher: Shape, student: Shape, tokens: int, *, repair: bool = True) -> Work:
    judged = max(tokens // 5, 1024)
    memory = _memory(teacher, student, tokens, repair)
    return Work(
        memory=memory,
        disk=_disk(teacher, student, tokens),
        gpu_memory=memory,
        tokens=tokens,
        weights_read=3 * teacher.parameters,
        flops=2 * (teacher.active_parameters - teacher.outer_parameters) * (tokens + 2 * judged),
        exact_flops=4 * judged * teacher.vocab * teacher.hidden + _repair(teacher, student, tokens),
    )


def distilling_work(teacher: Shape, student: Shape) -> Work:
    """A trained weight has a gradient, a step, two moments and a best value beside it."""
    trained = student.layers * student.block_parameters
    beside = 0 if is_narrower(teacher, student) else 2 * teacher.layers * teacher.block_parameters
    return Work(
        4 * student.parameters + 20 * trained + beside, 8 * student.parameters + 32 * trained
    )


def calibration_tokens(written: int, student: Shape) -> int:
    """Prunes on a share of what was written, so that the work scales with the budget."""
    return min(max(written // 4, 2000), 32 * max(student.ffn, student.hidden), _MOST_CALIBRATION)


def _memory(teacher: Shape, student: Shape, tokens: int, repair: bool) -> int:
    """Gives the largest of its steps: a block at work, the head, the basis, and the widest fit."""
    block = 4 * teacher.block_parameters + 2048 * 16 * _used(teacher) * (
        teacher.ffn + teacher.hidden
    )
    head = (4 * teacher.hidden + 256 * 16 + 4 * student.hidden) * teacher.vocab
    if not repair:
        return max(block, head)
    basis = 20 * teacher.hidden**2
    fit = 20 * student.ffn * (student.ffn + 2 * student.hidden)
    routed = 4 * tokens * student.used_experts * student.ffn
    return max(block, head, basis, fit + routed + 12 * tokens * student.hidden)


def _used(shape: Shape) -> int:
    return max(shape.used_experts, 1)


def _disk(teacher: Shape, student: Shape, tokens: int) -> int:
    """The student waits in a scratch file, first beside the trace and then beside its folder."""
    trace = 2 * (2 * teacher.layers + 1) * teacher.hidden * tokens
    return 4 * student.parameters + max(trace, 4 * student.parameters)


def _repair(teacher: Shape, student: Shape, tokens: int) -> float:
    """Counts float32 FLOPs, for the basis and for every fit."""
    wide = teacher.hidden
    narrow = student.hidden
    heads = student.heads * student.head_size
    rows = heads + 2 * student.kv_heads * student.head_size + (1 + student.gated) * student.ffn
    units = heads + _used(student) * student.ffn
    squares = 2 * narrow**2 + heads**2 + _used(student) * student.ffn**2
    by_token = rows * (wide + 3 * narrow) + squares + 2 * narrow * (units + wide)
    solving = student.ffn**3 / 3 + 3 * squares * narrow + wide * narrow * (rows + units)
    basis = 10 * wide**3 * (narrow < wide) + 2 * teacher.outer_parameters * narrow
    return basis + 2 * student.layers * (tokens * by_token + solving)
