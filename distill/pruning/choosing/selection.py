"""Selects which of the teacher's heads and neurons each student layer inherits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from distill.families.shape import Shape
from distill.llamacpp.layers.cutting import kept_layers
from distill.pruning.choosing.importance import Importance
from distill.pruning.dropping import Dropped, spans


@dataclass(frozen=True)
class Selection:
    """One student layer stands for a span of teacher layers, and draws from any of them."""

    span: range
    heads: dict[int, Tensor]  # by teacher layer: [kv heads, group] query heads
    neurons: dict[int, Tensor]  # by teacher layer: [ffn], or [experts, ffn]


def select(
    importance: Importance, teacher: Shape, student: Shape, reserved: int = 0
) -> list[Selection]:
    """Splits the teacher into the spans from which the most importance can be kept.

    The first two layers leave `reserved` KV heads free.
    """
    best_in = _chooser(importance, teacher, student)
    longest = 2 * -(-teacher.layers // student.layers)
    # By how many teacher layers they cover: the best score and selections for the layers so far.
    best: dict[int, tuple[float, list[Selection]]] = {0: (0.0, [])}
    for number in range(student.layers):
        kv_heads = student.kv_heads - (reserved if number < 2 else 0)
        extended: dict[int, tuple[float, list[Selection]]] = {}
        for start, (score, selections) in best.items():
            for end in range(start + 1, min(start + longest, teacher.layers) + 1):
                gain, selection = best_in(start, end, kv_heads, student.is_global(number))
                if end not in extended or score + gain > extended[end][0]:
                    extended[end] = score + gain, [*selections, selection]
        best = extended
    return best[teacher.layers][1]


def whole_layers(
    importance: Importance, teacher: Shape, student: Shape, dropped: Dropped
) -> list[Selection]:
    """Each student layer draws only on one of the layers that stay."""
    best_in = _chooser(importance, teacher, student)
    kept = kept_layers(teacher.layers, dropped)
    return [
        replace(best_in(n, n + 1, student.kv_heads, teacher.is_global(n))[1], span=span)
        for n, span in zip(kept, spans(teacher.layers, dropped), strict=True)
    ]


def strongest_layers(
    importance: Importance, teacher: Shape, selections: list[Selection]
) -> list[int]:
    """Picks the most important layer of each span, of the right kind if it has one."""

    def merit(number: int, layer: int) -> tuple[bool, float]:
        suits = teacher.has_free_pattern or teacher.is_global(layer) == teacher.is_global(number)
        return suits, float(importance.layers[layer])

    return [max(one.span, key=partial(merit, number)) for number, one in enumerate(selections)]


def head_rows(heads: Tensor, teacher: Shape) -> dict[str, Tensor]:
    """Gives the rows of q, k and v that belong to these [kv heads, group] query heads."""

    def rows(numbers: Tensor) -> Tensor:
        size = teacher.head_size
        return (numbers.flatten()[:, None] * size + torch.arange(size)).flatten()

    return {"q": rows(heads), **dict.fromkeys("kv", rows(heads[:, 0] // teacher.group))}


def _chooser(
    importance: Importance, teacher: Shape, student: Shape
) -> Callable[[int, int, int, bool], tuple[float, Selection]]:
    """Gives a function that finds the best units in a span, and their importance."""
    ranked = importance.heads.unflatten(1, (teacher.kv_heads, -1)).topk(student.group)
    groups = ranked.values.sum(2)  # [layers, kv heads]
    members = (
        (ranked.indices + torch.arange(teacher.kv_heads)[:, None] * teacher.group).sort().values
    )
    neurons = importance.neurons.topk(student.ffn)

    @cache
    def best_in(start: int, end: int, kv_heads: int, is_global: bool) -> tuple[float, Selection]:
        span = range(start, end)
        # Where a layer's number decides its kind, heads of the other kind are of no use to it.
        alike = torch.tensor([teacher.is_global(n) == is_global for n in range(teacher.layers)])
        useful = groups if teacher.has_free_pattern else groups * alike[:, None]
        head_span = span
        if teacher.qk_norm:  # one gain serves all heads of a layer, so they can't be mixed
            layer = start + int(useful[start:end].topk(kv_heads).values.sum(1).argmax())
            head_span = range(layer, layer + 1)
        head_score, kept_groups = _top(useful, head_span, kv_heads)
        heads = {layer: members[layer, kept] for layer, kept in kept_groups.items()}
        neuron_score, kept_neurons = neurons_in(span)
        return head_score + neuron_score, Selection(span, heads, kept_neurons)

    def neurons_in(span: range) -> tuple[float, dict[int, Tensor]]:
        if teacher.experts or teacher.post_norms:  # A router or a norm serves one layer's FFN.
            layer = max(span, key=lambda layer: float(neurons.values[layer].sum()))
            return float(neurons.values[layer].sum()), {layer: neurons.indices[layer].sort().values}
        score, ranks = _top(neurons.values, span, student.ffn)
        return score, {n: neurons.indices[n, kept].sort().values for n, kept in ranks.items()}

    return best_in


def _top(scores: Tensor, span: range, count: int) -> tuple[float, dict[int, Tensor]]:
    """Finds the `count` best columns in these rows of `scores`, by row."""
    top = scores[span.start : span.stop].flatten().topk(count)
    order = top.indices.sort().values
    rows = order // scores.shape[1] + span.start
    columns = order % scores.shape[1]
    return float(top.values.sum()), {row: columns[rows == row] for row in rows.unique().tolist()}
