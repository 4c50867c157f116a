"""A training step never waits for the device."""

import sys
from itertools import islice

import numpy as np
import pytest
import torch

import distill
from distill.compute import distributed
from distill.formats.samples import Role, with_features
from distill.methods import METHODS
from distill.train.model import ModelLearner
from distill.train.stream import Stream
from distill.train.trainer import Judges, Trainer
from tests import tiny
from tests.waiting import META, NoWaiting


def take_steps(learner, monkeypatch, features=0):
    samples = [sample[: 40 + 5 * n] for n, sample in enumerate(tiny.samples(12))]
    for sample in samples:
        sample["role"][:9] = Role.GIVEN
    if features:
        samples = [with_features(own, np.ones((len(own), features + 1))) for own in samples]
    stream = Stream(samples, samples[0]["token"][:0], learner.context, seed=0)
    trainer = Trainer(learner, stream, Judges([], []), METHODS["prune"].recipe, seed=0)
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", id)
    for talk in ("all_gather", "broadcast"):
        monkeypatch.setattr(distributed, talk, lambda _: pytest.fail("the workers talked"))
    with NoWaiting() as mode:
        taken = [trainer._step(step, 1e-3) for step in islice(stream.steps(200, 2), 2)]
    assert all(parts.is_meta for _, parts in taken) and mode.products > 30


@pytest.mark.parametrize("kind", ["llama", "gemma3", "falcon-40b", "gpt2"])
def test_a_students_step_never_waits(folder_of, monkeypatch, kind):
    monkeypatch.setattr("distill.train.loss._SAMPLED", 16)
    take_steps(ModelLearner(folder_of(kind), META, frozen_layers=1), monkeypatch)


@pytest.mark.parametrize("method", ["eagle3", "dspark", "medusa"])
def test_a_heads_step_never_waits(gguf_of, tmp_path, monkeypatch, method):
    distill.run(gguf_of(), method=method, tokens=500, quant="Q8_0", out=tmp_path, until="prune")
    learner = METHODS[method].learner(tmp_path / "untrained", META, 0)
    take_steps(learner, monkeypatch, learner.shape.features)


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: float(x.sum()),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x.unique(),
        lambda x: x[torch.arange(2)],
        lambda x: x + torch.ones(3).to(META),
    ],
)
def test_a_wait_would_be_caught(wait):
    with NoWaiting(), pytest.raises((AssertionError, RuntimeError, NotImplementedError)):
        wait(torch.ones(3, device=META))
