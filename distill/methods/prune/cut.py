"""Prunes a model from end to end."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from distill.compute.disk_tensors import DiskTensors
from distill.families.shape import Shape
from distill.formats.cache import Sample
from distill.formats.run import Initialised
from distill.methods.prune import copying
from distill.methods.prune.calibration import some_joined
from distill.methods.prune.importance import measure
from distill.methods.prune.repair import Repair
from distill.methods.prune.selection import select
from distill.methods.prune.trace import Trace
from distill.methods.prune.width import principal_directions
from distill.models.weights import Weights
from distill.util.progress import progress
from distill.util.units import show_count


@dataclass(frozen=True)
class Cut:
    shape: Shape
    tensor: Callable[[str], Tensor]  # most wait on disk
    result: Initialised

    def read(self, name: str) -> np.ndarray:
        return self.tensor(name).numpy()


def cut(
    teacher: Weights,
    student: Shape,
    samples: list[Sample],
    device: torch.device,
    scratch: Path,
    seed: int,
) -> Cut:
    needs_circuit = _is_deep_cut(teacher.shape, student) and copying.has_room(student)
    anchor = copying.anchor_token(samples) if needs_circuit else None
    with progress("prune") as advance:
        trace = Trace(teacher, some_joined(samples, teacher.shape.context), device, scratch)
        trace.record(lambda done: advance(done / 3, "running the teacher"))
        importance = measure(trace, lambda done: advance((1 + done) / 3, "measuring importance"))
        reserved = 0 if anchor is None else copying.reserved_kv_heads(student)
        selections = select(importance, teacher.shape, student, reserved)
        if student.has_free_pattern:  # Each layer is of the kind that its heads were.
            kinds = (teacher.shape.is_global(max(selection.heads)) for selection in selections)
            student = replace(student, global_pattern=tuple(kinds))
        host = student
        if anchor is not None:
            states = (trace.entering(selections[0].span.stop, chunk) for chunk in trace.chunks)
            host = copying.host_shape(student, states)
        tensors = DiskTensors(scratch)
        repair = Repair(trace, host, principal_directions(trace, host.hidden), tensors)
        repair.build(selections, lambda done: advance((2 + done) / 3, "repairing"))
        tensor: Callable[[str], Tensor] = tensors.__getitem__
        if anchor is not None:
            tensor, student = copying.graft(
                tensors, host.norm_eps, student, anchor, repair.divisors, seed
            )
        advance(1, f"{show_count(student.parameters)} parameters")
    result = Initialised(
        layer_importance=importance.layers.tolist(),
        spans=[[selection.span.start, selection.span.stop] for selection in selections],
        copying_channels=None if anchor is None else copying.output_channels(student),
    )
    return Cut(student, tensor, result)


def _is_deep_cut(teacher: Shape, student: Shape) -> bool:
    """Under a third of the blocks' weights are kept, and little of the teacher's skill."""
    return 3 * student.layers * student.block_parameters < teacher.layers * teacher.block_parameters
