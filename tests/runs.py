"""Looking into a run, steering one, and breaking one off."""

import json

import pytest

from distill.formats.rundir import run_text
from distill.formats.states import StateFile
from distill.train.recipe import Recipe
from distill.train.trainer import Trainer


def kept_states(run, features):
    """Gives its samples with the states that it kept, and fails at one that has none."""
    cache = run_text(run)
    (file,) = cache.folder.glob("states-*.bin")
    cache.states = StateFile(cache.folder, file.stem.removeprefix("states-"), features, 0)
    return cache.samples(lambda sample: pytest.fail("its states were not kept"))


def metrics_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def keep_last_weights(monkeypatch):
    """Agreement with a random teacher rises only by chance, and without that the start is kept."""
    monkeypatch.setattr(Recipe, "kept", lambda _, curve, __: len(curve) - 1)


def interrupt_training(monkeypatch, at):
    """Ctrl-C, once, as the `at`-th step from now begins. The list gets each step that begins."""
    step, steps = Trainer._step, []

    def interrupted_once(trainer, *rest):
        steps.append(trainer._state.step)
        if len(steps) == at:
            raise KeyboardInterrupt
        return step(trainer, *rest)

    monkeypatch.setattr(Trainer, "_step", interrupted_once)
    return steps
