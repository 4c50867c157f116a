"""Makes several cuts of a model, and keeps the one that is nearest it on held-out text."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from distill.compute.block import Source
from distill.compute.disk_tensors import DiskTensors
from distill.families.shape import Shape
from distill.formats.run import Initialised
from distill.formats.samples import Sample
from distill.models.weights import Weights
from distill.pruning.calibration import some_joined
from distill.pruning.choosing.importance import Importance, measure
from distill.pruning.choosing.judge import Judge
from distill.pruning.choosing.search import Search, excerpts, shares
from distill.pruning.choosing.selection import Selection, select, strongest_layers, whole_layers
from distill.pruning.dropping import Dropped, bounds, spans
from distill.pruning.repair import copying
from distill.pruning.repair.bridge import Strength, bridged
from distill.pruning.repair.refit import Repair
from distill.pruning.repair.width import largest_channels, principal_directions
from distill.pruning.shapes import (
    has_room_to_copy,
    is_deep_cut,
    is_narrower,
    reserved_kv_heads,
)
from distill.pruning.students import Refitted, Shortened, Sliced, with_kinds
from distill.pruning.trace import Trace
from distill.util.progress import Advance, progress
from distill.util.units import show_count

_STRENGTHS = [Strength(0.5, 0.5), Strength(0, 0.5), Strength(1, 0.5), Strength(0.5, 4)]
_BRIDGES_KEPT = 2  # for the last comparison, which reads all of the held-out text
_MOST_DROPPED = 0.5  # Up to this share of the layers, merging is slower than bridging, and worse.


@dataclass(frozen=True)
class Request:
    teacher: Weights
    shape: Shape
    samples: list[Sample]  # Fits are made on these,
    held_out: list[Sample]  # and choices on these.
    device: torch.device
    scratch: Path
    seed: int = 0
    dropped: Dropped | None = None  # None leaves them to be chosen.
    repair: bool = True
    draft: bool = False  # A deep cut then gets the copying circuit.


@dataclass(frozen=True)
class Cut:
    student: Source
    plain: Source  # This is the best cut without any repair,
    dropped: Dropped  # and it lacks these layers.
    result: Initialised

    @property
    def shape(self) -> Shape:
        return self.student.shape

    def read(self, name: str) -> np.ndarray:
        return self.student.read(name)


def cut(request: Request) -> Cut:
    with progress("prune") as advance:
        if request.shape == request.teacher.shape:
            whole, kept = (
                Shortened(request.teacher),
                bounds(spans(request.shape.layers, frozenset())),
            )
            result = Initialised(layer_importance=[], spans=kept, copying_channels=None)
            made = Cut(whole, whole, frozenset(), result)
        elif is_narrower(request.teacher.shape, request.shape):
            made = narrowed(request, *survey(request, advance), advance)
        else:
            made = _cut_depth(request, advance)
        advance(1, f"{show_count(request.shape.parameters)} parameters")
    return made


def layer_search(teacher: Weights, judge: Judge, held_out: list[Sample]) -> Search:
    def losses(drops: Sequence[Dropped]) -> list[float]:
        students = [Shortened(teacher, dropped) for dropped in drops]
        return [score.kl for score in judge.scores(students, excerpts(held_out))]

    return Search(teacher.shape.layers, losses, teacher.shape.period)


def _cut_depth(request: Request, advance: Advance) -> Cut:
    teacher = request.teacher
    depth = teacher.shape.layers
    count = depth - request.shape.layers
    judge = Judge.quick(teacher, request.device)
    advance(0, "choosing layers")
    search = layer_search(teacher, judge, request.held_out)
    importance = [] if request.dropped else shares(search.importance)
    drops = [request.dropped] if request.dropped else search.finalists(count)
    plains = [Shortened(teacher, dropped) for dropped in drops]
    spans_of: dict[Source, list[range]] = {plain: spans(depth, plain.dropped) for plain in plains}
    if request.repair:
        # A count that is no whole number of periods must otherwise lose the last layers.
        merges = not request.dropped and (
            count > _MOST_DROPPED * depth or count % teacher.shape.period
        )
        trace = _trace(request, judge, with_held_out=bool(merges))
        until = depth if merges else 1 + max(map(max, drops))
        trace.record(lambda done: advance(0.3 + 0.4 * done, "running the teacher"), until)
        advance(0.7, "repairing")
        students = [s for gone in drops for s in bridged(trace, gone, _STRENGTHS, request.scratch)]
        for student in judge.ranked(students, excerpts(request.held_out))[:_BRIDGES_KEPT]:
            spans_of[student] = spans(depth, student.dropped)
        if merges:
            advance(0.8, "merging layers")
            selections = select(measure(trace, lambda done: None), teacher.shape, request.shape)
            merged = _refitted(request, trace, selections, None, lambda done, state: None)
            spans_of[merged] = [selection.span for selection in selections]
    advance(0.9, "comparing the cuts")
    ranked = judge.ranked([*spans_of], request.held_out)
    plain = min(plains, key=ranked.index)
    covered = bounds(spans_of[ranked[0]])
    result = Initialised(layer_importance=importance, spans=covered, copying_channels=None)
    return Cut(ranked[0], plain, plain.dropped, result)


def survey(request: Request, advance: Advance) -> tuple[Trace, Importance]:
    trace = _trace(request)
    trace.record(lambda done: advance(done / 3, "running the teacher"))
    return trace, measure(trace, lambda done: advance((1 + done) / 3, "measuring importance"))


def narrowed(request: Request, trace: Trace, importance: Importance, advance: Advance) -> Cut:
    teacher = request.teacher
    shape = request.shape
    deep_draft = request.draft and is_deep_cut(teacher.shape, shape)
    copies = deep_draft and has_room_to_copy(shape)
    anchor = copying.anchor_token(request.samples) if copies else None
    if request.dropped is None:
        reserved = 0 if anchor is None else reserved_kv_heads(shape)
        selections = select(importance, teacher.shape, shape, reserved)
        kept = strongest_layers(importance, teacher.shape, selections)
        dropped = frozenset(range(teacher.shape.layers)) - {*kept}
    else:
        dropped = request.dropped
        selections = whole_layers(importance, teacher.shape, shape, dropped)
    plain = _sliced(request, trace, importance, dropped)
    student: Source = plain
    if request.repair:
        student = _refitted(request, trace, selections, anchor, advance)
    if request.repair and not deep_draft:  # A plain cut that deep is noise.
        student = Judge(teacher, request.device).ranked([plain, student], request.held_out)[0]
    chosen = plain.selections if student is plain else selections
    result = Initialised(
        layer_importance=importance.layers.tolist(),
        spans=bounds([selection.span for selection in chosen]),
        copying_channels=None if anchor is None else copying.output_channels(shape),
    )
    return Cut(student, plain, dropped, result)


def _trace(request: Request, judge: Judge | None = None, *, with_held_out: bool = True) -> Trace:
    samples = some_joined(request.samples, request.teacher.shape.context)
    block = judge.block if judge else None
    held_out = request.held_out if with_held_out else []
    return Trace(request.teacher, samples, held_out, request.device, request.scratch, block)


def _sliced(request: Request, trace: Trace, importance: Importance, dropped: Dropped) -> Sliced:
    teacher = request.teacher.shape
    selections = whole_layers(importance, teacher, request.shape, dropped)
    shape = with_kinds(request.shape, teacher, [max(one.heads) for one in selections])
    return Sliced(request.teacher, shape, selections, largest_channels(trace, shape.hidden))


def _refitted(
    request: Request,
    trace: Trace,
    selections: list[Selection],
    anchor: int | None,
    advance: Advance,
) -> Refitted:
    shape = with_kinds(request.shape, request.teacher.shape, [max(s.heads) for s in selections])
    tensors = DiskTensors(request.scratch)

    def repaired(host: Shape) -> Repair:
        basis = principal_directions(trace, host.hidden)
        if host.layer_norm and anchor is not None:
            basis -= basis.mean(1, keepdim=True)
        repair = Repair(trace, host, basis, tensors)
        repair.build(selections, lambda done: advance((2 + done) / 3, "repairing"))
        return repair

    if anchor is None:
        repaired(shape)
        return Refitted(shape, tensors.__getitem__)
    states = (trace.entering(selections[0].span.stop, chunk) for chunk in trace.fitting)
    repair = repaired(narrow := copying.host_shape(shape, states))
    host = copying.Host(tensors, narrow.norm_eps, repair.divisors, repair.inner_sizes)
    grafted = copying.Grafted(host, shape, anchor, request.seed)
    return Refitted(grafted.shape, grafted.tensor)
