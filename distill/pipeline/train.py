"""The third stage distils the draft from the cache, into `student/`."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from distill.compute import distributed
from distill.compute.device import is_cpu, open_device
from distill.formats.run import Initialised, Trained
from distill.formats.rundir import CHECKPOINT, RunDir, remove_checkpoint
from distill.llamacpp import Placement
from distill.methods.method import Method
from distill.models.fingerprint import model_fingerprint
from distill.pipeline.auditioning import AUDITION, audition_for
from distill.pipeline.job import Job
from distill.pipeline.text import Text, text_of
from distill.train import checkpoint
from distill.train.divergence import Diverged
from distill.train.metrics import Metrics
from distill.train.recipe import Recipe
from distill.train.stream import Stream
from distill.train.trainer import Judges, Trainer
from distill.util.budget import MOST_PASSES, Allowance
from distill.util.errors import Damaged
from distill.util.files import atomic, remove
from distill.util.progress import note


@dataclass(frozen=True)
class TrainConfig:
    """The first worker sends this to the others."""

    method: Method
    recipe: Recipe
    folder: Path
    start: Path
    initialised: Initialised
    frozen_layers: int
    text: Text
    accumulate: int | None
    placement: Placement
    seed: int


def train(job: Job, run: RunDir, seconds_left: Callable[[], float]) -> Trained:
    """`seconds_left` is asked once any time that a damaged checkpoint lost has been given back."""
    start = _start(run)
    _drop_unfit_checkpoint(run, start)
    state = run.state
    assert state.stages.prune
    method, settings = job.candidate.method, job.config.train
    trains_all = checkpoint.format_of(run.folder / CHECKPOINT) == 1  # That release froze no layer.
    frozen_layers = method.frozen_layers(job.candidate, state.stages.prune)
    config = TrainConfig(
        method=method,
        recipe=replace(method.recipe, settings=settings, halvings=state.divergences),
        folder=run.folder,
        start=start,
        initialised=state.stages.prune,
        frozen_layers=0 if trains_all else frozen_layers,
        text=replace(text_of(job, state), audition=audition_for(job, state, seconds_left())),
        accumulate=job.accumulate,
        placement=job.config.placement,
        seed=job.eval_config.seed,
    )
    allowance = Allowance(seconds_left(), saved=run.save)
    metrics = Metrics(
        run.folder,
        run.folder.resolve().name,
        job.trackers,
        sum(earlier.steps for earlier in state.rounds),
        sum(earlier.trained_tokens for earlier in state.rounds),
    )
    try:
        result = distributed.run_on_all(
            _train, config, bool(job.config.tokens), allowance=allowance, metrics=metrics
        )
    except Diverged as error:
        if not error.step:
            raise
        run.count_divergence()
        raise error.with_way_out(
            "Lower rates did not help. Repeat the command to go on from the last sound weights at "
            f"half the rate again, or train on this text with another --out: --data {run.folder}, "
            "and a lower learning_rate in --config."
        ) from None
    remove(run.folder / AUDITION)
    return result


def round_start(run: RunDir) -> Path:
    return run.folder / f"start-{len(run.state.rounds)}"


def _train(
    config: TrainConfig,
    by_tokens: bool,
    allowance: Allowance | None = None,
    metrics: Metrics | None = None,
) -> Trained:
    """Every worker runs this. The first has the `allowance`, and keeps the `metrics`."""
    method, settings = config.method, config.recipe.settings
    device = open_device(distributed.share_of(config.placement))
    learner = method.learner(config.start, device, config.frozen_layers)
    length = settings.length_within(learner.context)
    text = config.text.for_student(learner.context, length)
    ahead = not is_cpu(device) or bool(config.placement.gpu_layers)
    stream = Stream(text.samples, text.opening, length, config.seed, ahead=ahead)
    allowance = allowance or Allowance()
    if by_tokens:
        allowance.tokens = round((settings.passes or method.passes) * stream.rows)
    allowance.most_tokens = round((settings.passes or MOST_PASSES) * stream.rows)
    judges = Judges(text.held_out, text.audition)
    trainer = Trainer(learner, stream, judges, config.recipe, config.seed, config.accumulate)
    result = trainer.train(allowance, config.folder / CHECKPOINT, metrics)
    learner.finish(list(text.held_out))
    method.finish(learner, config.initialised, list(text.held_out), result)
    learner.save(config.folder / "student")
    return result


def _drop_unfit_checkpoint(run: RunDir, start: Path) -> None:
    """It holds only the weights that are trained. The others are read from the `start`."""
    fingerprint = model_fingerprint(start)
    try:
        if (saved := run.folder / CHECKPOINT).exists():
            checkpoint.verify(saved)
            if run.has_changed(start.name, fingerprint):
                raise Damaged(f"{start} has changed.")
    except Damaged as error:
        note(f"{error} Training starts again.")
        remove_checkpoint(run.folder)
        run.restart_stage()
    run.state.own_inputs[start.name] = fingerprint
    run.save()


def _start(run: RunDir) -> Path:
    """A later round trains a copy, since a resumed stage must find its start unchanged."""
    if not run.state.rounds:
        return run.folder / "untrained"
    if not (copy := round_start(run)).exists():
        with atomic(copy) as scratch:
            shutil.copytree(run.folder / "student", scratch)
    return copy
