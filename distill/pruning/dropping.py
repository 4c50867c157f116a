"""Reads, checks and shows the sets of layers that a cut drops. Layers count from 0."""

import re
from collections.abc import Sequence

from distill.families.shape import Shape
from distill.llamacpp.layers.cutting import kept_layers
from distill.util.errors import DistillError

Dropped = frozenset[int]

_RUN = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?")


def parse_layers(layers: str | Sequence[int], depth: int) -> Dropped:
    """Takes numbers, and ranges that include both ends."""
    text = layers if isinstance(layers, str) else ",".join(map(str, layers))
    parts = re.findall(r"[^\s,;]+", re.sub(r"\s*[-\u2010-\u2014]\s*", "-", text.strip("[] ")))
    dropped: set[int] = set()
    for part in parts or [""]:
        if not (run := _RUN.fullmatch(part)) or (first := int(run[1])) > (
            last := int(run[2] or first)
        ):
            raise DistillError(
                f"--drop is {text!r}. Write layers and rising ranges, like 13-18,25."
            )
        if last >= depth:
            raise DistillError(
                f"--drop has layer {last}, and the teacher's are 0 to {depth - 1}. Count from 0."
            )
        dropped.update(range(first, last + 1))
    if len(dropped) == depth:
        raise DistillError("--drop has every layer. Leave at least one.")
    return frozenset(dropped)


def show_layers(dropped: Dropped) -> str:
    return ",".join(f"{g[0]}-{g[-1]}" if len(g) > 1 else str(g[0]) for g in gaps(dropped))


def kept_count(depth: int, layers: int | None, dropped: Dropped | None) -> int:
    if layers is not None and not 1 <= layers < depth:
        raise DistillError(
            f"--layers is {layers}, and the teacher has {depth}. "
            f"Give a number from 1 to {depth - 1}."
        )
    return layers or depth - len(dropped or ())


def require_kinds_kept(teacher: Shape, dropped: Dropped) -> None:
    kept = kept_layers(teacher.layers, dropped)
    moved = [
        old for new, old in enumerate(kept) if teacher.is_global(new) != teacher.is_global(old)
    ]
    if moved and not teacher.has_free_pattern:
        raise DistillError(
            f"without {show_layers(dropped)}, layer {moved[0]} would run as another kind of layer, "
            f"since its number decides that. Drop {teacher.period} adjacent layers at a time."
        )


def gaps(dropped: Dropped) -> list[range]:
    starts = sorted(layer for layer in dropped if layer - 1 not in dropped)
    stops = sorted(layer + 1 for layer in dropped if layer + 1 not in dropped)
    return list(map(range, starts, stops))


def spans(depth: int, dropped: Dropped) -> list[range]:
    """Each layer that stays stands for itself and the gap after it."""
    starts = kept_layers(depth, dropped)[1:]
    return list(map(range, [0, *starts], [*starts, depth]))


def bounds(covered: list[range]) -> list[list[int]]:
    """Reports store spans in this form."""
    return [[span.start, span.stop] for span in covered]
