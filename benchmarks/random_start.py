"""Trains a pruned student's shape from random weights, as a rival for `benchmarks.siblings`.

It gets the run's text, loss and passes. Every weight learns, the embedding and the head too, by
plain Adam. Choose RATE by the held-out agreement that this prints.

Usage: python -m benchmarks.random_start RUN TEACHER SIZE RATE OUT
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from distill.export.cached import as_gguf
from distill.export.student import write_student
from distill.formats.rundir import CHECKPOINT, run_text
from distill.formats.samples import Sample, opening_of
from distill.llamacpp import Model
from distill.methods.prune import Prune
from distill.models.weights import open_model
from distill.pruning.shapes import student_shape
from distill.train.batches import Batch
from distill.train.loss import loss_of_logits
from distill.train.model import ModelLearner
from distill.train.optimiser import RelativeAdam
from distill.train.stream import Stream
from distill.train.trainer import Judges, Trainer
from distill.util.budget import Allowance
from distill.util.files import scratch_folder


class WholeLearner(ModelLearner):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, torch.device("cpu"))
        self.trained = self._weights = dict(self.model.requires_grad_().named_parameters())

    def learn(self, samples: list[Sample], rng: np.random.Generator, share: float = 1) -> Tensor:
        batch = Batch(samples)
        hidden, rows, _ = next(self.guesses(batch, rng))
        columns = self.columns(batch.field("top")[rows], rng)
        teacher = torch.from_numpy(batch.field("logprob")[rows]).float()
        loss = loss_of_logits(self._loss, columns.logits(hidden), columns.top, teacher).mean()
        (share * loss).backward()
        return loss.detach()

    def optimiser(self) -> RelativeAdam:
        return RelativeAdam(self.trained, dict.fromkeys(self.trained, torch.ones(())))


def write_random(folder: Path, name: str, size: str) -> None:
    teacher = open_model(name)
    shape = student_shape(teacher.family, teacher.shape, size)
    rng = np.random.default_rng(0)

    def read(tensor: str) -> np.ndarray:
        dims = shape.tensors()[tensor]
        if len(dims) > 1:
            return 0.02 * rng.standard_normal(dims, np.float32)
        return np.full(dims, tensor.endswith("weight"), np.float32)

    target = Model(as_gguf(name), vocab_only=True)
    write_student(folder, teacher.family, shape, read, target, teacher.path)


def main(run: str | Path, teacher: str, size: str, rate: str, out: str | Path) -> None:
    samples, held_out = run_text(Path(run)).split()
    with scratch_folder(Path(out).parent) as scratch:
        write_random(scratch / "start", teacher, size)
        learner = WholeLearner(scratch / "start")
        stream = Stream(samples, opening_of(samples), learner.context, seed=0)
        recipe = replace(Prune.recipe, rate=float(rate), far_rate=float(rate))
        allowance = Allowance()
        allowance.tokens = Prune.passes * stream.rows
        trainer = Trainer(learner, stream, Judges(held_out, []), recipe, seed=0)
        result = trainer.train(allowance, scratch / CHECKPOINT)
        learner.save(Path(out))
    print(f"Held-out agreement: {result.agreement:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
