"""Looking into a run, and breaking one off."""

from distill.formats.cache import Cache
from distill.train.trainer import Trainer
from distill.util.files import read_json


def cache_of(run, features=0):
    return Cache(run / "cache", read_json(run / "cache/index.json")["fingerprint"], features)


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
