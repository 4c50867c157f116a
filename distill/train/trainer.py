"""The training loop."""

import math
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from distill.compute import team
from distill.formats.cache import Sample
from distill.train import checkpoint
from distill.train.batches import endless, grouped
from distill.train.checkpoint import Position
from distill.train.loss import Loss, divergence
from distill.train.optimiser import Optimiser
from distill.train.recipe import Recipe
from distill.util.budget import Allowance
from distill.util.progress import note, progress
from distill.util.units import show_count

_FEWEST_STEPS, _LEAST_BATCH = 32, 700
_CHECKS = 5
_MOST_SECONDS_UNSAVED = 600


class Learner(Protocol):
    trained: dict[str, Tensor]
    sharded: set[str]  # those of which each worker has only its own rows
    context: int
    batch_tokens: int

    def optimiser(self) -> Optimiser: ...

    def learn(
        self, samples: list[Sample], loss: Loss, rng: np.random.Generator
    ) -> tuple[float, float]:
        """Adds to the gradients on `trained`. Returns the loss, and the FLOPs that it took."""

    def predictions(self, samples: list[Sample]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """On answers: logits, the columns of the teacher's top tokens, and its log-probs."""

    def save(self, folder: Path) -> None: ...


class Trainer:
    """Each worker has one. A step is the mean of `accumulate` batches, by default one for each."""

    def __init__(
        self,
        student: Learner,
        samples: list[Sample],
        held_out: list[Sample],
        seed: int,
        accumulate: int | None = None,
    ) -> None:
        self._student, self._samples, self._held_out, self._seed = student, samples, held_out, seed
        self._optimiser = student.optimiser()
        self._position = Position(accumulate or team.size())
        self._best: dict[str, torch.Tensor] = {}

    def train(
        self, allowance: Allowance, choose: Callable[[float], Recipe], saved: Path
    ) -> dict[str, Any]:
        """Goes on from `saved` if it exists, and leaves the student with its best weights."""
        if team.leaders(saved.exists()):
            self._restore(saved)
        else:
            self._check()
        position, checked = self._position, time.monotonic()
        already, recipe = position.done, choose(position.curve[0]["kl"])
        batches = islice(
            endless(self._samples, self._batch_tokens, self._student.context, self._seed),
            position.step * position.accumulate,
            None,
        )
        with progress("train") as advance:
            while position.done < 1:
                advance(position.done, self._status())
                rate = recipe.rate_at(position.step, position.done)
                if not self._step(list(islice(batches, position.accumulate)), recipe.loss, rate):
                    note("warning: the loss is no longer finite. Keeping the best weights so far.")
                    break
                before, done = position.done, min(allowance.used(position.tokens, already), 1)
                overdue = time.monotonic() - checked > _MOST_SECONDS_UNSAVED
                position.done, overdue = team.leaders((done, overdue))  # their clocks differ
                if int(position.done * _CHECKS) > int(before * _CHECKS) or overdue:
                    self._check()
                    groups = {"weights": self._student.trained, "best": self._best}
                    groups["adam"] = self._optimiser.state()
                    checkpoint.save(saved, position, groups, self._student.sharded)
                    allowance.saved()
                    checked = time.monotonic()
            advance(1, self._status())
        self._load(self._best)
        return {
            "tokens": position.tokens,
            "agreement": max(point["agreement"] for point in position.curve),
            "flops_per_second": position.flops / max(position.stepping_seconds, 1e-9),
            "curve": position.curve,
        }

    @property
    def _batch_tokens(self) -> int:
        """Short text would otherwise be over before the warm-up is."""
        short = sum(map(len, self._samples)) // (_FEWEST_STEPS * self._position.accumulate)
        return min(self._student.batch_tokens, max(short, _LEAST_BATCH))

    def _step(self, batches: list[list[Sample]], loss: Loss, rate: float) -> bool:
        began, position, student = time.monotonic(), self._position, self._student
        value, flops = np.sum(team.everyones(self._learn_own(batches, loss)), 0).tolist()
        if not math.isfinite(value):
            return False
        for name, weight in student.trained.items():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            if name not in student.sharded:
                team.average(weight.grad)
            if team.size() != len(batches):
                weight.grad *= team.size() / len(batches)
        self._optimiser.step(rate)
        position.step += 1
        position.tokens += sum(len(sample) for batch in batches for sample in batch)
        position.flops += flops
        position.stepping_seconds += time.monotonic() - began
        return True

    def _learn_own(self, batches: list[list[Sample]], loss: Loss) -> np.ndarray:
        """The sums of loss and FLOPs over this worker's share of a step."""
        sums, first = np.zeros(2), self._position.step * len(batches)
        for turn in range(0, len(batches), team.size()):
            rng = np.random.default_rng([self._seed, first + (number := turn + team.rank())])
            if number < len(batches):
                sums += self._student.learn(batches[number], loss, rng)
            else:  # FSDP needs every worker in every pass
                self._student.learn(batches[0], lambda *rows: 0 * loss(*rows), rng)
        return sums

    @torch.no_grad()
    def _check(self) -> None:
        """Scores the held-out answers, and keeps the weights if they are the best yet."""
        student, agreed, losses = self._student, [], []
        for samples in grouped(self._held_out, self._batch_tokens):
            for logits, top, logprob in student.predictions(samples):
                agreed.append(logits.argmax(1) == top[:, 0])
                losses.append(divergence(logits, top, logprob))
        agreement, loss = team.leaders(
            [float(torch.cat(x).float().mean()) for x in (agreed, losses)]
        )
        curve = self._position.curve
        if not math.isfinite(loss) and curve:
            return
        if all((agreement, -loss) > (point["agreement"], -point["kl"]) for point in curve):
            self._best = {
                name: p.detach().to("cpu", copy=True) for name, p in student.trained.items()
            }
        curve.append({"tokens": self._position.tokens, "agreement": agreement, "kl": loss})

    @torch.no_grad()
    def _load(self, weights: dict[str, Tensor]) -> None:
        for name, weight in self._student.trained.items():
            weight.copy_(weights[name])

    def _restore(self, saved: Path) -> None:
        self._position, groups = checkpoint.load(saved, self._student.sharded)
        self._load(groups["weights"])
        self._optimiser.restore(groups["adam"])
        self._best = {name: weight.clone() for name, weight in groups["best"].items()}

    def _status(self) -> str:
        tokens, agreement = self._position.tokens, self._position.curve[-1]["agreement"]
        return f"{show_count(tokens)} tokens, held-out agreement {agreement:.3f}"
