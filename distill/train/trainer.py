"""The training loop."""

import math
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from distill.budget import Allowance
from distill.cache import Role, Sample
from distill.progress import note, progress
from distill.train import checkpoint
from distill.train.batches import Batch, endless, grouped
from distill.train.checkpoint import Position
from distill.train.loss import Loss, divergence, loss_and_gradient, sampled_columns
from distill.train.optimiser import RelativeAdam
from distill.train.recipe import Recipe
from distill.train.student import Student
from distill.units import show_count

_WARM_UP_STEPS = 8
_CHECKS = 5
_MOST_SECONDS_UNSAVED = 600


class Trainer:
    def __init__(
        self, student: Student, samples: list[Sample], held_out: list[Sample], seed: int
    ) -> None:
        self._student, self._samples, self._held_out, self._seed = student, samples, held_out, seed
        self._optimiser = RelativeAdam(student.trained, student.layers)
        self._batch_tokens = 700 if student.device.type == "cpu" else 4096
        self._position = Position()
        self._best: dict[str, torch.Tensor] = {}

    def train(
        self, allowance: Allowance, choose: Callable[[float], Recipe], saved: Path
    ) -> dict[str, Any]:
        """Goes on from `saved` if it exists, and leaves the student with its best weights."""
        if saved.exists():
            self._restore(saved)
        else:
            self._check()
        position, checked = self._position, time.monotonic()
        already, recipe = position.done, choose(position.curve[0]["kl"])
        batches = islice(
            endless(self._samples, self._batch_tokens, self._student.context, self._seed),
            position.step,
            None,
        )
        with progress("train") as advance:
            while position.done < 1:
                advance(position.done, self._status())
                warmth = min((position.step + 1) / _WARM_UP_STEPS, 1)
                rate = recipe.rate * warmth * (1 - position.done)
                if not self._step(next(batches), recipe.loss, rate):
                    note("warning: the loss is no longer finite. Keeping the best weights so far.")
                    break
                before, position.done = (
                    position.done,
                    min(allowance.used(position.tokens, already), 1),
                )
                overdue = time.monotonic() - checked > _MOST_SECONDS_UNSAVED
                if int(position.done * _CHECKS) > int(before * _CHECKS) or overdue:
                    self._check()
                    groups = {"weights": self._student.trained, "best": self._best}
                    checkpoint.save(saved, position, groups | {"adam": self._optimiser.state()})
                    allowance.saved()
                    checked = time.monotonic()
            advance(1, self._status())
        self._student.model.load_state_dict(self._best, strict=False)
        return {
            "tokens": position.tokens,
            "agreement": max(point["agreement"] for point in position.curve),
            "flops_per_second": position.flops / max(position.stepping_seconds, 1e-9),
            "curve": position.curve,
        }

    def _step(self, samples: list[Sample], loss: Loss, rate: float) -> bool:
        began, student, position = time.monotonic(), self._student, self._position
        batch = Batch.of(samples, student.device)
        hidden = student.hidden(batch)
        columns = sampled_columns(
            student.head, batch.top, np.random.default_rng([self._seed, position.step])
        )
        value, gradient = loss_and_gradient(loss, hidden, columns, batch.logprob, student.dtype)
        if not math.isfinite(value):
            return False
        hidden.backward(gradient)
        self._optimiser.step(rate)
        tokens = sum(map(len, samples))
        weights = sum(weight.numel() for weight in student.trained.values())
        position.step += 1
        position.tokens += tokens
        position.flops += 6 * weights * tokens + 4 * columns.head.numel() * len(hidden)
        position.stepping_seconds += time.monotonic() - began
        return True

    @torch.no_grad()
    def _check(self) -> None:
        """Scores the held-out answers, and keeps the weights if they are the best yet."""
        student, agreed, losses = self._student, [], []
        for samples in grouped(self._held_out, self._batch_tokens):
            batch = Batch.of(samples, student.device, Role.ANSWER)
            parts = (x.split(128) for x in (student.hidden(batch), batch.top, batch.logprob))
            for hidden, top, logprob in zip(*parts, strict=True):
                logits = hidden @ student.head.T
                agreed.append(logits.argmax(1) == top[:, 0])
                losses.append(divergence(logits, top, logprob))
        agreement, loss = float(torch.cat(agreed).float().mean()), float(torch.cat(losses).mean())
        curve = self._position.curve
        if not math.isfinite(loss) and curve:
            return
        if all(agreement > point["agreement"] for point in curve):
            self._best = {
                name: p.detach().to("cpu", copy=True) for name, p in student.trained.items()
            }
        curve.append({"tokens": self._position.tokens, "agreement": agreement, "kl": loss})

    def _restore(self, saved: Path) -> None:
        self._position, groups = checkpoint.load(saved)
        self._student.model.load_state_dict(groups["weights"], strict=False)
        self._optimiser.restore(groups["adam"])
        self._best = {name: weight.clone() for name, weight in groups["best"].items()}

    def _status(self) -> str:
        tokens, agreement = self._position.tokens, self._position.curve[-1]["agreement"]
        return f"{show_count(tokens)} tokens, held-out agreement {agreement:.3f}"
