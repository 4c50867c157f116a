"""This is the training loop."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from distill.compute import distributed
from distill.formats.run import CurvePoint, Trained, TrainSettings
from distill.formats.samples import Role, Sample
from distill.train import checkpoint
from distill.train.checkpoint import TrainState
from distill.train.divergence import RECENT, Diverged, Watch, require_sound
from distill.train.learner import Learner, Measure
from distill.train.metrics import Line, Metrics
from distill.train.recipe import Recipe, rate_at
from distill.train.schedule import Schedule
from distill.train.stream import Step, Stream, grouped
from distill.util.budget import Allowance
from distill.util.progress import Advance, note, progress
from distill.util.units import show_count

_FEWEST_STEPS = 32
_LEAST_BATCH = 700
_CHECKS = 5
_MOST_SECONDS_UNSAVED = 600
_SLOWDOWNS = (1, 2, 8, 64)  # The rate is divided by these, after so many divergences.


@dataclass(frozen=True)
class Judges:
    """The `audition` has answers to prompts of another source than the training text's."""

    held_out: Sequence[Sample]
    audition: Sequence[Sample]


class Trainer:
    """Each worker has one. A step is the mean of `accumulate` batches, by default one for each.

    Steps are taken in legs. Only between legs does the host wait for the device, to read the losses
    back, and do the workers talk of anything but gradients.
    """

    def __init__(
        self,
        learner: Learner,
        stream: Stream,
        judges: Judges,
        recipe: Recipe,
        seed: int,
        accumulate: int | None = None,
    ) -> None:
        self._learner = learner
        self._stream = stream
        self._judges = judges
        self._recipe = recipe
        self._seed = seed
        self._optimiser = learner.optimiser()
        self._state = TrainState(accumulate or distributed.world_size())
        self._best: dict[str, Tensor] = {}
        self._metrics: Metrics | None = None

    def train(self, allowance: Allowance, saved: Path, metrics: Metrics | None = None) -> Trained:
        """Goes on from `saved` if it exists, and leaves the learner with its best weights."""
        self._metrics = metrics
        if distributed.broadcast(saved.exists()):
            self._restore(saved)
        else:
            self._keep(self._check())
        try:
            with progress("train") as advance:
                while self._state.done < 1:
                    try:
                        self._go_on(allowance, saved, advance)
                    except Diverged as error:
                        self._go_back(error, saved)
                advance(1, self._status())
        finally:
            if metrics:
                metrics.close()
        self._load(self._best)
        state = self._state
        curve = list(map(CurvePoint.model_validate, state.curve))
        return Trained(
            tokens=state.tokens,
            agreement=curve[self._kept].agreement,
            flops_per_second=state.flops / max(state.stepping_seconds, 1e-9),
            curve=curve,
            kept=self._kept,
            steps=state.step,
            settings=self._settings,
            losses=metrics.losses() if metrics else [],
            divergences=state.divergences,
        )

    def _go_on(self, allowance: Allowance, saved: Path, advance: Advance) -> None:
        """Trains to the end, with a check and a checkpoint now and then."""
        state, settings = self._state, self._settings
        assert settings.loss and settings.batch_tokens
        self._learner.use_loss(settings.loss)
        if self._metrics:
            self._metrics.rewind(state.step, settings.to_json())
        self._log([] if state.step else [{"step": 0} | _as_line(state.curve[0])])
        steps = self._stream.steps(settings.batch_tokens, state.accumulate, state.step)
        schedule = Schedule(allowance, state.tokens, state.done)
        watch = Watch(state.recent_losses, state.curve[-1]["kl"])
        checked = 0.0
        while state.done < 1:
            part, began = int(state.done * _CHECKS), time.monotonic()
            taken: list[tuple[Line, Tensor]] = []
            while len(taken) < schedule.leg and int(state.done * _CHECKS) == part:
                advance(state.done, self._status())
                taken.append(self._step(next(steps), self._rate(settings)))
                state.done = schedule.done(state.tokens)
            lines = self._read_back(taken)
            state.stepping_seconds += time.monotonic() - began
            now = schedule.read_clock(state.tokens)
            state.done = schedule.done(state.tokens)
            is_due = int(state.done * _CHECKS) > part
            is_saved = is_due or now - checked > _MOST_SECONDS_UNSAVED
            try:
                for line in lines:
                    watch.see(int(line["step"]) - 1, line["loss"], line["gradient_norm"])
                if is_saved:
                    lines[-1] |= _as_line(point := self._check())
            finally:
                self._log(lines, sync=is_saved)
            if is_saved:
                if is_due or schedule.is_timed:  # Otherwise the clock would choose the weights.
                    self._keep(point)
                self._save(saved)
                allowance.saved()
                watch = Watch(state.recent_losses, state.curve[-1]["kl"])
                checked = schedule.read_clock(state.tokens)

    def _step(self, step: Step, rate: float) -> tuple[Line, Tensor]:
        """Gives its line, and this worker's parts of the loss and the gradient's squared norm."""
        state, learner = self._state, self._learner
        share = distributed.world_size() / state.accumulate
        loss = torch.zeros((), device=learner.device)
        for number, samples in step.batches:
            rng = np.random.default_rng([self._seed, number or 0])
            if number is None:
                learner.learn(samples, rng, 0)
            else:
                loss += learner.learn(samples, rng, share) / state.accumulate
        counted = [loss.new_zeros(1)]
        for name, weight in learner.trained.items():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            if name not in learner.sharded:
                distributed.all_reduce_mean(weight.grad)
            if name in learner.sharded or not distributed.rank():
                counted.append(weight.grad)
        square = torch.nn.utils.get_total_norm(counted).square()
        self._optimiser.step(rate)
        state.step += 1
        state.tokens += step.tokens
        line = {"step": state.step, "tokens": state.tokens, "learning_rate": rate}
        return line, torch.stack([loss, square])

    def _read_back(self, taken: list[tuple[Line, Tensor]]) -> list[Line]:
        state = self._state
        own = torch.stack([parts for _, parts in taken]).cpu().numpy(), self._learner.flops
        figures, flops = map(sum, zip(*distributed.all_gather(own), strict=True))
        self._learner.flops = 0
        state.flops += flops
        losses, squares = np.transpose(figures).tolist()
        state.recent_losses = [*state.recent_losses, *losses][-RECENT:]
        slowed = {"divergences": state.divergences} if state.divergences else {}
        return [
            line | {"loss": loss, "gradient_norm": square**0.5} | slowed
            for (line, _), loss, square in zip(taken, losses, squares, strict=True)
        ]

    def _go_back(self, error: Diverged, saved: Path) -> None:
        """Before the first checkpoint, the best weights are those of the start."""
        state = self._state
        if (divergences := state.divergences + 1) == len(_SLOWDOWNS) or not error.step:
            raise error
        self._optimiser = self._learner.optimiser()
        if distributed.broadcast(saved.exists()):
            self._restore(saved)
        else:
            self._load(self._best)
            self._state = TrainState(state.accumulate, curve=state.curve)
        self._state.divergences = divergences
        note(
            f"warning: {error.cause} at step {error.step}. Training goes back to step "
            f"{self._state.step}, at 1/{_SLOWDOWNS[divergences]} of the learning rate."
        )

    def _check(self) -> Line:
        state = self._state
        held_out, audition = distributed.broadcast(
            [
                self._learner.measure(grouped(samples, self._batch_tokens) if samples else [])
                for samples in (self._judges.held_out, self._judges.audition)
            ]
        )
        require_sound(state.step, held_out.kl, state.curve[0]["kl"] if state.curve else held_out.kl)
        point = {"tokens": state.tokens, **held_out._asdict()}
        if self._judges.audition:
            point["audition_tokens"] = _answers(self._judges.audition)
            point["audition_agreement"] = audition.agreement
            point["audition_tokens_per_step"] = audition.tokens_per_step
        return point

    def _keep(self, point: Line) -> None:
        """Adds it to the curve, and keeps the weights if they are the best yet."""
        self._state.curve.append(point)
        if self._kept == len(self._state.curve) - 1:
            trained = self._learner.trained
            self._best = {name: p.detach().to("cpu", copy=True) for name, p in trained.items()}

    @property
    def _kept(self) -> int:
        return self._recipe.kept(self._state.curve, _answers(self._judges.held_out))

    @property
    def _settings(self) -> TrainSettings:
        chosen = self._recipe.loss_and_rate(self._state.curve[0]["kl"])
        length = self._recipe.settings.length_within(self._learner.context)
        passes = round(self._state.tokens / max(self._stream.rows, 1), 2) or None
        sizes = {"batch_tokens": self._batch_tokens, "length": length, "passes": passes}
        return chosen.model_copy(update={name: size for name, size in sizes.items() if size})

    @property
    def _batch_tokens(self) -> int:
        """Short text would otherwise be over before the warm-up is."""
        short = self._stream.rows // (_FEWEST_STEPS * self._state.accumulate)
        own = min(self._learner.batch_tokens, max(short, _LEAST_BATCH))
        return self._recipe.settings.batch_tokens or own

    def _rate(self, settings: TrainSettings) -> float:
        assert settings.learning_rate
        state = self._state
        return rate_at(
            settings.learning_rate / _SLOWDOWNS[state.divergences], state.step, state.done
        )

    def _log(self, lines: list[Line], *, sync: bool = False) -> None:
        if self._metrics:
            self._metrics.add(lines, sync=sync)

    @torch.no_grad()
    def _load(self, weights: dict[str, Tensor]) -> None:
        for name, weight in self._learner.trained.items():
            weight.copy_(weights[name])

    def _save(self, saved: Path) -> None:
        groups = {"weights": self._learner.trained, "best": self._best}
        groups["adam"] = self._optimiser.state()
        checkpoint.save(saved, self._state, groups, self._learner.sharded)

    def _restore(self, saved: Path) -> None:
        self._state, group = checkpoint.load(saved, self._learner.sharded)
        self._best = {}  # Memory holds one group at a time.
        self._optimiser.restore(group("adam"))
        self._load(group("weights"))
        self._best = {name: weight.clone() for name, weight in group("best").items()}

    def _status(self) -> str:
        state = self._state
        loss = f", loss {np.mean(state.recent_losses[-16:]):.3f}" if state.recent_losses else ""
        agreement = state.curve[-1]["agreement"]
        return f"{show_count(state.tokens)} tokens{loss}, held-out agreement {agreement:.3f}"


def _answers(samples: Sequence[Sample]) -> int:
    return max(sum(int(np.count_nonzero(own["role"] == Role.ANSWER)) for own in samples), 1)


def _as_line(point: Line) -> Line:
    """Says in their names which figures are on the held-out text."""
    held_out = Measure._fields
    return {"held_out_" * (name in held_out) + name: value for name, value in point.items()}
