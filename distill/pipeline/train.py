"""The third stage distils the draft from the cache, into `student/`."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from distill.compute import distributed
from distill.compute.device import open_device
from distill.formats.cache import Cache
from distill.formats.run import Initialised, Trained
from distill.formats.rundir import CHECKPOINT, RunDir, remove_checkpoint
from distill.llamacpp import Placement
from distill.methods.method import Method
from distill.models.fingerprint import model_fingerprint
from distill.pipeline.job import Job
from distill.pipeline.refills import Part, parts, start_again
from distill.pipeline.text import student_text
from distill.train import checkpoint
from distill.train.recipe import Recipe
from distill.train.trainer import Diverged, Trainer
from distill.util.budget import MOST_PASSES, Allowance
from distill.util.errors import Damaged
from distill.util.files import atomic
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
    cache: Cache
    part: Part
    own_tokens: tuple[Path, Path] | None
    accumulate: int | None
    placement: Placement
    seed: int


def train(job: Job, run: RunDir, seconds_left: Callable[[], float]) -> Trained:
    """`seconds_left` is asked once any time that a damaged checkpoint lost has been given back."""
    start = _start(run)
    _drop_unfit_checkpoint(run, start)
    assert run.state.stages.prune
    trains_all = checkpoint.format_of(run.folder / CHECKPOINT) == 1  # That release froze no layer.
    if not (run.folder / CHECKPOINT).exists():
        start_again(run)
    config = partial(
        TrainConfig,
        method=job.candidate.method,
        recipe=job.candidate.method.recipe.slowed(2**run.state.divergences),
        folder=run.folder,
        start=start,
        initialised=run.state.stages.prune,
        frozen_layers=0 if trains_all else job.candidate.frozen_layers,
        cache=job.cache(),
        own_tokens=job.own_tokens(run.state),
        accumulate=job.accumulate,
        placement=job.config.placement,
        seed=job.eval_config.seed,
    )
    texts = parts(job, run)
    result = None
    while not result:
        part = next(texts)
        tokens = round(job.candidate.method.passes * part.rows) if job.config.tokens else None
        allowance = Allowance(seconds_left() - part.writing_seconds, tokens, run.save)
        allowance.most_tokens = round(MOST_PASSES * part.rows)
        try:
            result = distributed.run_on_all(_train, config(part=part), allowance=allowance)
        except Diverged as error:
            if not error.step:
                raise Diverged(0, "Check the models' weights, or try another --device.") from None
            run.count_divergence()
            way_out = "Repeat the command to go on from the last sound weights at half the rate."
            raise Diverged(error.step, way_out) from None
    return result


def round_start(run: RunDir) -> Path:
    return run.folder / f"start-{len(run.state.rounds)}"


def _train(config: TrainConfig, allowance: Allowance | None = None) -> Trained | None:
    """Every worker runs this. The first has the `allowance`, and says when it is spent.

    It gives no result while there are more parts to train on.
    """
    method = config.method
    device = open_device(distributed.share_of(config.placement))
    learner = method.learner(config.start, device, config.frozen_layers)
    text = config.cache, config.own_tokens, learner.context, config.part.text
    samples, held_out = student_text(*text)
    trainer = Trainer(learner, samples, held_out, config.seed, config.accumulate)
    saved = config.folder / CHECKPOINT
    result = trainer.train(allowance or Allowance(), config.recipe, saved, config.part.until)
    if config.part.until <= trainer.done < 1:
        return None
    method.finish(learner, config.initialised, held_out, result)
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
