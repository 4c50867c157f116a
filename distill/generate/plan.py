"""The student's shape and what a run needs, from metadata alone."""

from collections.abc import Iterator
from dataclasses import replace
from math import log

from distill.families.family import Family
from distill.families.shape import Shape
from distill.formats.cache import MOST_BYTES, row_type
from distill.methods.eagle3.layout import HeadShape
from distill.methods.medusa import layout as medusa
from distill.util.errors import DistillError
from distill.util.units import parse_size, show_count

CONVERSATION, TYPICALLY_WRITTEN = 352, 280  # tokens, where the teacher prompts itself

_BLOCK, _K_BLOCK = 32, 256  # what llama.cpp's quantisations need an input width to divide by
_MOST_EMBEDDING = 0.55  # of the student
_TOLERANCE = 0.1
_MOST_CALIBRATION = 1 << 16  # tokens; each takes 4 bytes of disk for every channel of every layer
_HEAD_SIZE, _DRAFT_VOCAB = 64, 8192
_MEDUSA_HEADS = 3


def student_shape(
    family: Family, teacher: Shape, size: str | int, *, k_quant: bool = False
) -> Shape:
    """Width goes last: the embedding is inherited best whole. Depth goes faster than the FFN."""
    wanted = parse_size(size, teacher.parameters)
    if wanted >= teacher.parameters:
        raise DistillError(
            f"--size {size} is not below the teacher's {show_count(teacher.parameters)} "
            "parameters. A draft must be much smaller; try --size 25%."
        )
    narrowing = min(
        1,
        (4 * wanted / teacher.parameters) ** 0.6,
        _MOST_EMBEDDING * wanted / teacher.outer_parameters,
    )

    def distance(shape: Shape) -> float:
        full_ffn = replace(shape, ffn=teacher.ffn * shape.hidden // teacher.hidden)
        kept = max(wanted - shape.outer_parameters, 1) / (
            teacher.layers * full_ffn.block_parameters
        )
        depth = teacher.layers * min(kept, 1) ** 0.7
        widths = {"hidden": shape.hidden, "ffn": shape.ffn}
        awkward = [
            name
            for name, n in widths.items()
            if n % _K_BLOCK and (k_quant or n != getattr(teacher, name))
        ]
        return (
            2 * abs(log(shape.hidden / teacher.hidden / narrowing))
            + abs(log(shape.layers / depth))
            + 10 * abs(log(shape.parameters / wanted))
            + len(awkward) * (1 if k_quant else 0.3)
        )

    shapes = [s for s in _candidates(family, teacher, wanted) if s.parameters < teacher.parameters]
    if close := [s for s in shapes if abs(s.parameters / wanted - 1) <= _TOLERANCE]:
        return min(close, key=distance)
    nearest = min((s.parameters for s in shapes), key=lambda n: abs(n - wanted), default=0)
    raise DistillError(
        f"no student of this teacher has about {show_count(wanted)} parameters. "
        + (f"The nearest is --size {show_count(nearest)}." if nearest else "Use a larger teacher.")
    )


def head_shape(teacher: Shape) -> HeadShape:
    """No wider than a short run can train, unless that would be a small part of the teacher."""
    wanted = max(teacher.hidden, _HEAD_SIZE) + _HEAD_SIZE  # with room for the tokens' codes
    heads = min(wanted, max(1024, teacher.hidden // 2)) // _HEAD_SIZE
    hidden, last = heads * _HEAD_SIZE, teacher.layers - 1
    return HeadShape(
        layers=1,
        hidden=hidden,
        heads=heads,
        kv_heads=heads,
        head_size=_HEAD_SIZE,
        ffn=hidden,
        vocab=teacher.vocab,
        context=teacher.context,
        norm_eps=1e-6,
        tied=False,
        # Most pairs then barely turn, and can match tokens at any distance.
        rope={"rope_type": "default", "rope_theta": 1e12},
        target_hidden=teacher.hidden,
        target_layers=(min(2, last // 2), min(3 * teacher.layers // 4, last), last),
        draft_vocab=_draft_vocab(teacher),
    )


def medusa_shape(teacher: Shape) -> HeadShape:
    return medusa.medusa_shape(
        teacher.layers,
        layers=_MEDUSA_HEADS,
        hidden=teacher.hidden,
        ffn=max(teacher.hidden // 2 // _BLOCK, 1) * _BLOCK,
        vocab=teacher.vocab,
        context=teacher.context,
        draft_vocab=_draft_vocab(teacher),
    )


HEAD_SHAPES = {"eagle3": head_shape, "medusa": medusa_shape}  # by method


def _draft_vocab(teacher: Shape) -> int:
    return min(max(_DRAFT_VOCAB, teacher.vocab // 8), teacher.vocab) // _BLOCK * _BLOCK


def shallower(teacher: Shape, layers: int) -> Shape:
    if not 1 <= layers < teacher.layers:
        raise DistillError(
            f"--layers is {layers}, and the teacher has {teacher.layers}. "
            f"Give a number from 1 to {teacher.layers - 1}."
        )
    return replace(teacher, layers=layers)


def calibration_tokens(written: int, student: Shape) -> int:
    """How much text to prune on: a share of what was written, so that it scales with the budget."""
    return min(max(written // 4, 2000), 32 * max(student.ffn, student.hidden), _MOST_CALIBRATION)


def pruning_memory(teacher: Shape, student: Shape, tokens: int) -> int:
    """The largest of its steps: a block at work, the head, the basis, and the widest fit."""
    block = 4 * teacher.block_parameters + 2048 * 16 * (teacher.ffn + teacher.hidden)
    head = (4 * teacher.hidden + 256 * 16 + 4 * student.hidden) * teacher.vocab
    basis = 20 * teacher.hidden**2
    fit = 20 * student.ffn * (student.ffn + 2 * student.hidden)
    return max(block, head, basis, fit + 12 * tokens * student.hidden)


def pruning_disk(teacher: Shape, student: Shape, tokens: int) -> int:
    """The student waits in a scratch file, first beside the trace and then beside its folder."""
    trace = 2 * (2 * teacher.layers + 1) * teacher.hidden * tokens
    return 4 * student.parameters + max(trace, 4 * student.parameters)


def suits_torch(teacher: Shape, room: int) -> bool:
    """Whether one device with this much memory may hold it for generating."""
    return 4 * teacher.parameters < 0.6 * room


def kv_bytes(shape: Shape) -> int:
    """For one token."""
    return 4 * shape.layers * shape.kv_heads * shape.head_size


def sequences_at_once(teacher: Shape, length: int, memory: int, on_gpu: bool) -> int:
    """Enough to be bound by compute, if their KV cache fits."""
    room = memory // 4 if on_gpu else min(max(2 << 30, 4 * teacher.parameters), memory // 2)
    return min(max(room // (kv_bytes(teacher) * length), 1), 256 if on_gpu else 120)


def cache_bytes(tokens: int, features: int, free: int) -> tuple[int, int]:
    """The size that the cache should reach, and where it stops. Given tokens take rows too."""
    expected = round(1.5 * tokens * row_type(features).itemsize)
    bound = min(max(MOST_BYTES, 2 * expected), max(free // 2, 1 << 28 if features else MOST_BYTES))
    return min(expected, bound), bound


def _candidates(family: Family, teacher: Shape, wanted: int) -> Iterator[Shape]:
    stride = _BLOCK if teacher.hidden <= 8 * _K_BLOCK else _K_BLOCK
    for hidden in sorted({teacher.hidden, *range(stride, teacher.hidden, stride)}):
        if not (narrow := _with_width(family, teacher, hidden)):
            continue
        bare = replace(narrow, ffn=0).block_parameters
        per_neuron = replace(narrow, ffn=1).block_parameters - bare
        for layers in range(1, teacher.layers + 1):
            room = ((wanted - narrow.outer_parameters) / layers - bare) / per_neuron
            for block in (_BLOCK, _K_BLOCK):
                ffn = min(max(round(room / block), 1) * block, teacher.ffn)
                yield replace(narrow, layers=layers, ffn=ffn)


def _with_width(family: Family, teacher: Shape, hidden: int) -> Shape | None:
    """Heads keep their size, so that their rotary frequencies still mean the same."""
    if hidden == teacher.hidden:
        return teacher
    options = [
        replace(teacher, hidden=hidden, heads=kv_heads * group, kv_heads=kv_heads)
        for kv_heads in range(1, teacher.kv_heads + 1)
        for group in range(1, teacher.group + 1)
        if kv_heads * group * teacher.head_size == hidden
        or (family.free_heads and hidden % (kv_heads * group) == 0)  # transformers insists
    ]
    ideal = teacher.heads * hidden / teacher.hidden
    return min(
        options,
        key=lambda s: (abs(log(s.heads / ideal)), abs(s.group - teacher.group)),
        default=None,
    )
