"""Training, from one student folder to the next. Every worker runs it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distill.budget import Allowance
from distill.cache import Cache
from distill.compute import team
from distill.compute.device import open_device
from distill.machine import Placement
from distill.train import checkpoint, recipe
from distill.train.gain import tune_gain
from distill.train.head import HeadStudent
from distill.train.student import Student
from distill.train.trainer import Trainer
from distill.weights import Weights


@dataclass(frozen=True)
class Course:
    method: str
    start: Path
    checkpoint: Path
    end: Path
    cache: Cache
    copying_channels: list[int] | None
    accumulate: int | None
    placement: Placement
    seed: int


def train(course: Course, allowance: Allowance | None = None) -> dict[str, Any]:
    """The leader has the `allowance`, and tells the others when it is spent."""
    device = open_device(team.share_of(course.placement))
    student = (
        HeadStudent(course.start, device)
        if course.method == "eagle3"
        else Student(course.start, device, _frozen_layers(course))
    )
    choose = {
        "prune": recipe.for_pruned,
        "align": recipe.for_pretrained,
        "eagle3": recipe.for_head,
    }[course.method]
    samples, held_out = course.cache.split()
    trainer = Trainer(student, samples, held_out, course.seed, course.accumulate)
    results = trainer.train(allowance or Allowance(), choose, course.checkpoint)
    if course.copying_channels:
        assert isinstance(student, Student)
        results |= tune_gain(student, slice(*course.copying_channels), held_out)
    student.save(course.end)
    return results


def _frozen_layers(course: Course) -> int:
    """A pretrained student aligns as well by its upper half alone, in two thirds of the time."""
    if course.method != "align" or checkpoint.format_of(course.checkpoint) == 1:  # trained all
        return 0
    return Weights(course.start).shape.layers // 2
