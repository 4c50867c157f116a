"""Training, from one student folder to the next. Every worker runs it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distill.compute import team
from distill.compute.device import open_device
from distill.formats.cache import Cache, Sample
from distill.methods.eagle3.learner import HeadStudent
from distill.methods.medusa.learner import MedusaStudent
from distill.methods.prune.gain import tune_gain
from distill.models.weights import Weights
from distill.train import checkpoint, recipe
from distill.train.student import Student
from distill.train.trainer import Learner, Trainer
from distill.util.budget import Allowance
from distill.util.errors import DistillError
from distill.util.machine import Placement

_HEADS: dict[str, Callable[..., Learner]] = {"eagle3": HeadStudent, "medusa": MedusaStudent}


@dataclass(frozen=True)
class Course:
    method: str  # or heal: to align a transplanted student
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
    student: Learner = (
        _HEADS[course.method](course.start, device)
        if course.method in _HEADS
        else Student(course.start, device, _frozen_layers(course))
    )
    choose = {
        "prune": recipe.for_pruned,
        "align": recipe.for_pretrained,
        "heal": recipe.for_pruned,
        "eagle3": recipe.for_head,
        "medusa": recipe.for_medusa,
    }[course.method]
    samples, held_out = (_within(part, student.context) for part in course.cache.split())
    trainer = Trainer(student, samples, held_out, course.seed, course.accumulate)
    results = trainer.train(allowance or Allowance(), choose, course.checkpoint)
    if course.copying_channels:
        assert isinstance(student, Student)
        results |= tune_gain(student, slice(*course.copying_channels), held_out)
    student.save(course.end)
    return results


def _within(samples: list[Sample], context: int) -> list[Sample]:
    """A student's context may be shorter than the teacher's."""
    kept = [sample[:context] for sample in samples if sample["role"][:context].any()]
    if not kept:
        raise DistillError(
            f"the prompts leave no room for an answer in the student's context of {context} "
            "tokens. Shorten them, or give another --student."
        )
    return kept


def _frozen_layers(course: Course) -> int:
    """A pretrained student aligns as well by its upper half alone, in two thirds of the time."""
    if course.method != "align" or checkpoint.format_of(course.checkpoint) == 1:  # trained all
        return 0
    return Weights(course.start).shape.layers // 2
