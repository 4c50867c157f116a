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
            if n % K_BLOCK and (k_quant or n != getattr(teacher, name))
        ]
        return (
            2 * abs(log(shape.hidden / teacher.hidden / narrowing))
            + abs(log(shape.layers / depth))
            + 10 * abs(log(shape.parameters / wanted))
            + len(awkward) * (1 if k_quant else 0.3)
        )

    shapes = [s for s in _shapes_near(family, teacher, wanted) if s.parameters < teacher.parameters]
    if close := [s for s in shapes if abs(s.parameters / wanted - 1) <= _TOLERANCE]:
        return min(close, key=distance)
    nearest = min((s.parameters for s in shapes), key=lambda n: abs(n - wanted), default=0)
    raise DistillError(
        f"no student of this teacher has about {show_count(wanted)} parameters. "
        + (f"The nearest is --size {show_count(nearest)}." if nearest else "Use a larger teacher.")
    )


def shallower(teacher: Shape, layers: int) -> Shape:
    if not 1 <= layers < teacher.layers:
        raise DistillError(
            f"--layers is {layers}, and the teacher has {teacher.layers}. "
            f"Give a number from 1 to {teacher.layers - 1}."
        )
    return replace(teacher, layers=layers)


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
