"""The student's shape is chosen here, from the teacher's shape and the size that was asked for."""

from collections.abc import Iterator
from dataclasses import replace
from math import log

from distill.families.family import Family
from distill.families.shape import Shape
from distill.formats.quant import BLOCK, K_BLOCK
from distill.util.errors import DistillError
from distill.util.units import parse_size, show_count

_MOST_EMBEDDING = 0.55  # The embedding may be this share of the student.
_TOLERANCE = 0.1

# The copying circuit takes so many channels, a head of this size, and three heads of a layer.
CHANNELS = 128
CODE_BITS = 64
_COPYING_HEADS = 3


def student_shape(
    family: Family, teacher: Shape, size: str | int, *, k_quant: bool = False, at_most: bool = False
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
            if n % K_BLOCK and (k_quant or n != getattr(teacher, name))
        ]
        return (
            2 * abs(log(shape.hidden / teacher.hidden / narrowing))
            + abs(log(shape.layers / depth))
            + 10 * abs(log(shape.parameters / wanted))
            + len(awkward) * (1 if k_quant else 0.3)
        )

    limit = wanted + 1 if at_most else teacher.parameters
    shapes = [s for s in _shapes_near(family, teacher, wanted) if s.parameters < limit]
    if close := [s for s in shapes if abs(s.parameters / wanted - 1) <= _TOLERANCE]:
        return min(close, key=distance)
    nearest = min((s.parameters for s in shapes), key=lambda n: abs(n - wanted), default=0)
    raise DistillError(
        f"no student of this teacher has about {show_count(wanted)} parameters. "
        + (f"The nearest is --size {show_count(nearest)}." if nearest else "Use a larger teacher.")
    )


def thinned_shape(teacher: Shape, parameters: int) -> Shape | None:
    """Gives the teacher with fewer experts, if that alone can bring it down to this size."""
    counts = range(max(teacher.used_experts, 2), teacher.experts)
    shapes = (replace(teacher, experts=count) for count in reversed(counts))
    is_smaller = parameters < teacher.parameters
    return next((shape for shape in shapes if is_smaller and shape.parameters <= parameters), None)


def kept_experts(teacher: Shape, asked: int | None) -> int:
    least, most = max(teacher.used_experts, 2), teacher.experts - 1
    if asked is not None and not least <= asked <= most:
        fix = f"Give {least} to {most}." if least <= most else "Give --layers instead."
        raise DistillError(f"--experts is {asked}, and the teacher has {teacher.experts}. {fix}")
    return asked or teacher.experts


def narrower(
    family: Family,
    teacher: Shape,
    width: int | None,
    heads: int | None,
    kv_heads: int | None,
    ffn: int | None,
) -> Shape:
    """Whatever is not given stays as it is, except that the heads follow the width."""
    given = {"hidden": width, "heads": heads, "kv_heads": kv_heads, "ffn": ffn}
    for flag, (name, value) in zip(
        ("width", "heads", "kv-heads", "ffn"), given.items(), strict=True
    ):
        if value is not None and not 1 <= value <= (most := getattr(teacher, name)):
            raise DistillError(
                f"--{flag} is {value}, and the teacher has {most}. Give a number from 1 to {most}."
            )
    base = replace(teacher, ffn=ffn or teacher.ffn)
    hidden = width or teacher.hidden
    options = _head_options(family, base, hidden)
    if options := [
        s for s in options if heads in (None, s.heads) and kv_heads in (None, s.kv_heads)
    ]:
        return _nearest_heads(base, hidden, options)
    divides = (
        "is a multiple of --heads" if family.free_heads else f"is {teacher.head_size} times --heads"
    )
    raise DistillError(
        f"no {family.name} of width {hidden} has such heads. "
        f"Choose them so that --width {divides}, and --heads is 1 to {teacher.group} times "
        f"--kv-heads, which is at most {teacher.kv_heads}."
    )


def is_narrower(teacher: Shape, student: Shape) -> bool:
    return student.block_tensors() != teacher.block_tensors()


def is_deep_cut(teacher: Shape, student: Shape) -> bool:
    """Under a third of the blocks' weights are kept, and little of the teacher's skill."""
    return 3 * student.layers * student.block_parameters < teacher.layers * teacher.block_parameters


def reserved_kv_heads(shape: Shape) -> int:
    return -(-_COPYING_HEADS // shape.group)


def has_room_to_copy(shape: Shape) -> bool:
    roomy = shape.layers >= 3 and shape.hidden >= 3 * CHANNELS and shape.head_size >= CODE_BITS
    return roomy and shape.kv_heads > reserved_kv_heads(shape)


def _shapes_near(family: Family, teacher: Shape, wanted: int) -> Iterator[Shape]:
    stride = BLOCK if teacher.hidden <= 8 * K_BLOCK else K_BLOCK
    for hidden in sorted({teacher.hidden, *range(stride, teacher.hidden, stride)}):
        if not (narrow := _with_width(family, teacher, hidden)):
            continue
        bare = replace(narrow, ffn=0).block_parameters
        per_neuron = replace(narrow, ffn=1).block_parameters - bare
        for layers in range(1, teacher.layers + 1):
            room = ((wanted - narrow.outer_parameters) / layers - bare) / per_neuron
            for block in (BLOCK, K_BLOCK):
                ffn = min(max(round(room / block), 1) * block, teacher.ffn)
                yield replace(narrow, layers=layers, ffn=ffn)


def _with_width(family: Family, teacher: Shape, hidden: int) -> Shape | None:
    if hidden == teacher.hidden:
        return teacher
    options = _head_options(family, teacher, hidden)
    return _nearest_heads(teacher, hidden, options) if options else None


def _head_options(family: Family, teacher: Shape, hidden: int) -> list[Shape]:
    """Heads keep their size, so that their rotary frequencies still mean the same."""
    return [
        replace(teacher, hidden=hidden, heads=kv_heads * group, kv_heads=kv_heads)
        for kv_heads in range(1, teacher.kv_heads + 1)
        for group in range(1, teacher.group + 1)
        if kv_heads * group * teacher.head_size == hidden
        or (family.free_heads and hidden % (kv_heads * group) == 0)  # transformers insists
        or (hidden, kv_heads * group) == (teacher.hidden, teacher.heads)
    ]


def _nearest_heads(teacher: Shape, hidden: int, options: list[Shape]) -> Shape:
    ideal = teacher.heads * hidden / teacher.hidden
    return min(options, key=lambda s: (abs(log(s.heads / ideal)), abs(s.group - teacher.group)))
