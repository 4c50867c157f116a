"""Pruning from end to end."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from distill.cache import Sample
from distill.compute.block import Tensors, load_outer
from distill.progress import progress
from distill.prune import copying
from distill.prune.calibration import some_joined
from distill.prune.choice import choose
from distill.prune.importance import measure
from distill.prune.repair import Repair
from distill.prune.trace import Text, Trace
from distill.prune.width import principal_directions
from distill.shape import Shape
from distill.units import show_count
from distill.weights import Weights


@dataclass(frozen=True)
class Cut:
    shape: Shape
    tensors: Tensors
    layer_importance: list[float]
    spans: list[range]  # of teacher layers, for each student layer
    copying_channels: list[int] | None  # the first and the end, if it has the circuit

    def read(self, name: str) -> np.ndarray:
        return self.tensors[name].numpy()

    def summary(self) -> dict[str, Any]:
        spans = [[span.start, span.stop] for span in self.spans]
        return {
            "layer_importance": self.layer_importance,
            "spans": spans,
            "copying_channels": self.copying_channels,
        }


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
    with (
        tempfile.TemporaryDirectory(dir=scratch, prefix=".", suffix=".partial") as folder,
        progress("prune") as advance,
    ):
        text = Text(some_joined(samples, teacher.shape.context), teacher, device)
        trace = Trace(teacher, text, Path(folder))
        trace.record(lambda done: advance(done / 3, "running the teacher"))
        importance = measure(trace, lambda done: advance((1 + done) / 3, "measuring importance"))
        reserved = 0 if anchor is None else copying.reserved_kv_heads(student)
        choices = choose(importance, teacher.shape, student, reserved)
        host = (
            student
            if anchor is None
            else copying.host_shape(student, trace.entering(choices[0].span.stop))
        )
        outer = load_outer(teacher, device)
        repair = Repair(trace, outer, host, principal_directions(trace, outer, host.hidden))
        tensors = repair.build(choices, lambda done: advance((2 + done) / 3, "repairing"))
        if anchor is not None:
            tensors, student = copying.graft(
                tensors, host.norm_eps, student, anchor, repair.divisors, seed
            )
        advance(1, f"{show_count(student.parameters)} parameters")
    channels = None if anchor is None else copying.output_channels(student)
    tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
    return Cut(
        student, tensors, importance.layers.tolist(), [choice.span for choice in choices], channels
    )


def _is_deep_cut(teacher: Shape, student: Shape) -> bool:
    """Under a third of the blocks' weights are kept, and little of the teacher's skill."""
    return 3 * student.layers * student.block_parameters < teacher.layers * teacher.block_parameters
