"""This is the training loop."""

import math
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from distill.compute import distributed
from distill.formats.cache import Role, Sample
from distill.formats.run import CurvePoint, Trained
from distill.train import checkpoint
from distill.train.batches import endless, grouped
from distill.train.checkpoint import TrainState
from distill.train.loss import Loss, generalised_cross_entropy, kl_loss
from distill.train.optimiser import Optimiser
from distill.train.recipe import Recipe
from distill.util.budget import Allowance
from distill.util.errors import DistillError
from distill.util.progress import progress
from distill.util.units import show_count

_FEWEST_STEPS = 32
_LEAST_BATCH = 700
_CHECKS = 5
_MOST_SECONDS_UNSAVED = 600


class Diverged(DistillError):
    """The last checkpoint, if there is one, is from before the loss stopped being finite."""

    def __init__(self, step: int, way_out: str = "Try another --seed or --device.") -> None:
        super().__init__(f"training failed: the loss is not finite at step {step}. {way_out}")
        self.step = step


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
        """Yields answers' logits, the columns of the teacher's top tokens, and its log-probs."""

    def save(self, folder: Path) -> None: ...


class Trainer:
    """Each worker has one. A step is the mean of `accumulate` batches, by default one for each."""

    def __init__(
        self,
        learner: Learner,
        samples: list[Sample],
        held_out: list[Sample],
        seed: int,
        accumulate: int | None = None,
    ) -> None:
        self._learner = learner
        self._samples = samples
        self._held_out = held_out
        self._seed = seed
        self._optimiser = learner.optimiser()
        self._state = TrainState(accumulate or distributed.world_size())
        self._best: dict[str, torch.Tensor] = {}

    @property
    def done(self) -> float:
        return self._state.done

    def train(self, allowance: Allowance, recipe: Recipe, saved: Path, until: float = 1) -> Trained:
        """Goes on from `saved` if it exists, and leaves the learner with its best weights.

        It stops once the share `until` of the schedule is `done`.
        """
        if distributed.broadcast(saved.exists()):
            self._restore(saved)
        else:
            self._check(recipe)
        state = self._state
        checked = time.monotonic()
        already = state.done
        far = recipe.is_far(state.curve[0]["kl"])
        loss = generalised_cross_entropy if far else kl_loss
        first = state.step * state.accumulate
        context = self._learner.context
        batches = endless(self._samples, self._batch_tokens, context, self._seed, first)
        with progress("train") as advance:
            while state.done < until:
                advance(state.done, self._status())
                rate = recipe.rate_at(state.step, state.done, far=far)
                self._step(list(islice(batches, state.accumulate)), loss, rate)
                before = state.done
                done = min(max(allowance.used(state.tokens, already), before), 1)
                overdue = time.monotonic() - checked > _MOST_SECONDS_UNSAVED
                state.done, overdue = distributed.broadcast((done, overdue))  # their clocks differ
                due = int(state.done * _CHECKS) > int(before * _CHECKS)
                if due or overdue or state.done >= until:
                    self._check(recipe)
                    groups = {"weights": self._learner.trained, "best": self._best}
                    groups["adam"] = self._optimiser.state()
                    checkpoint.save(saved, state, groups, self._learner.sharded)
                    allowance.saved()
                    checked = time.monotonic()
            advance(1, self._status())
        self._load(self._best)
        curve = list(map(CurvePoint.model_validate, state.curve))
        kept = self._kept(recipe)
        return Trained(
            tokens=state.tokens,
            agreement=curve[kept].agreement,
            flops_per_second=state.flops / max(state.stepping_seconds, 1e-9),
            curve=curve,
            kept=kept,
        )

    @property
    def _batch_tokens(self) -> int:
        """Short text would otherwise be over before the warm-up is."""
        short = sum(map(len, self._samples)) // (_FEWEST_STEPS * self._state.accumulate)
        return min(self._learner.batch_tokens, max(short, _LEAST_BATCH))

    def _step(self, batches: list[list[Sample]], loss: Loss, rate: float) -> None:
        began = time.monotonic()
        state = self._state
        learner = self._learner
        value, flops = np.sum(distributed.all_gather(self._learn_own(batches, loss)), 0).tolist()
        if not math.isfinite(value):
            raise Diverged(state.step)
        for name, weight in learner.trained.items():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            if name not in learner.sharded:
                distributed.all_reduce_mean(weight.grad)
            if distributed.world_size() != len(batches):
                weight.grad *= distributed.world_size() / len(batches)
        self._optimiser.step(rate)
        state.step += 1
        state.tokens += sum(len(sample) for batch in batches for sample in batch)
        state.flops += flops
        state.stepping_seconds += time.monotonic() - began

    def _learn_own(self, batches: list[list[Sample]], loss: Loss) -> np.ndarray:
        """Sums the loss and the FLOPs over this worker's share of a step."""
        sums = np.zeros(2)
        first = self._state.step * len(batches)
        for turn in range(0, len(batches), distributed.world_size()):
            rng = np.random.default_rng([self._seed, first + (number := turn + distributed.rank())])
            if number < len(batches):
                sums += self._learner.learn(batches[number], loss, rng)
            else:  # FSDP needs every worker in every pass
                self._learner.learn(batches[0], lambda *rows: 0 * loss(*rows), rng)
        return sums

    @torch.no_grad()
    def _check(self, recipe: Recipe) -> None:
        """Scores the held-out answers, and keeps the weights if they are the best yet."""
        learner = self._learner
        agreed = []
        losses = []
        for samples in grouped(self._held_out, self._batch_tokens):
            for logits, top, logprob in learner.predictions(samples):
                agreed.append(logits.argmax(1) == top[:, 0])
                losses.append(kl_loss(logits, top, logprob))
        agreement, loss = distributed.broadcast(
            [float(torch.cat(x).float().mean()) for x in (agreed, losses)]
        )
        curve = self._state.curve
        if not math.isfinite(loss):  # No checkpoint may hold such weights.
            raise Diverged(self._state.step)
        curve.append({"tokens": self._state.tokens, "agreement": agreement, "kl": loss})
        if self._kept(recipe) == len(curve) - 1:
            self._best = {
                name: p.detach().to("cpu", copy=True) for name, p in learner.trained.items()
            }

    def _kept(self, recipe: Recipe) -> int:
        answers = sum(np.count_nonzero(own["role"] == Role.ANSWER) for own in self._held_out)
        return recipe.kept(self._state.curve, max(int(answers), 1))

    @torch.no_grad()
    def _load(self, weights: dict[str, Tensor]) -> None:
        for name, weight in self._learner.trained.items():
            weight.copy_(weights[name])

    def _restore(self, saved: Path) -> None:
        self._state, groups = checkpoint.load(saved, self._learner.sharded)
        self._load(groups["weights"])
        self._optimiser.restore(groups["adam"])
        self._best = {name: weight.clone() for name, weight in groups["best"].items()}

    def _status(self) -> str:
        tokens = self._state.tokens
        agreement = self._state.curve[-1]["agreement"]
        return f"{show_count(tokens)} tokens, held-out agreement {agreement:.3f}"
