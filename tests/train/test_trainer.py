from dataclasses import dataclass

import numpy as np
import pytest
import torch

from distill.train import checkpoint
from distill.train.batches import Batch
from distill.train.loss import kl_loss
from distill.train.optimiser import RelativeAdam
from distill.train.recipe import Recipe
from distill.train.trainer import Diverged, Trainer
from distill.util.budget import Allowance
from tests import tiny

CPU = torch.device("cpu")


class Table:
    """This learner has a row of logits for each token."""

    context, batch_tokens, sharded = 512, 700, frozenset()

    def __init__(self):
        self.trained = {"table": torch.zeros(tiny.VOCAB, tiny.VOCAB, requires_grad=True)}

    def optimiser(self):
        return RelativeAdam(self.trained, {"table": torch.ones(1)})

    def learn(self, samples, loss, rng):
        value = loss(*next(self.predictions(samples))).mean()
        value.backward()
        return value.item(), 1

    def predictions(self, samples):
        batch = Batch.of(samples, CPU)
        yield self.trained["table"][batch.tokens[batch.has_loss]], batch.top, batch.logprob


@dataclass(frozen=True)
class GoesWrong(Recipe):
    late_rate: float = 0

    def rate_at(self, step, done, far):
        return self.rate if done < 0.5 else self.late_rate


def counting():
    samples = tiny.samples(40)
    for sample in samples:  # The teacher counts upwards.
        sample["top"] = (sample["token"][:, None] + np.arange(1, 33)) % tiny.VOCAB
        sample["logprob"][:, 1:] = -np.inf
    return samples


@pytest.mark.parametrize("tokens", [1400, 3500, 14_000])  # A check or a step comes next.
def test_a_loss_that_is_not_finite_fails_and_leaves_a_sound_checkpoint(tmp_path, tokens):
    trainer = Trainer(Table(), counting()[:36], counting()[36:], seed=0)
    with pytest.raises(Diverged):
        trainer.train(Allowance(tokens=tokens), GoesWrong(0.3, late_rate=np.nan), tmp_path / "c")
    groups = checkpoint.load(tmp_path / "c", set())[1]
    assert all(tensor.isfinite().all() for group in groups.values() for tensor in group.values())


def test_training_that_goes_wrong_ends_with_its_best_weights(tmp_path):
    samples = counting()
    learner, held_out = Table(), samples[36:]
    recipe = GoesWrong(0.3, late_rate=-5)
    trainer = Trainer(learner, samples[:36], held_out, seed=0)
    result = trainer.train(Allowance(tokens=14_000), recipe, tmp_path / "saved")
    first, *_, last = result.curve
    best = max(result.curve, key=lambda point: (point.agreement, -point.kl))
    assert first.agreement < 0.01 and best.agreement == result.agreement > 0.9
    assert last.agreement < 0.1 and result.curve[result.kept] == best
    kl = kl_loss(*next(learner.predictions(held_out))).mean().item()
    assert kl == pytest.approx(best.kl)


@pytest.mark.parametrize(("positions", "kept"), [(100, 0), (10_000, 2)])
def test_a_gain_within_the_noise_keeps_the_start(positions, kept):
    curve = [{"agreement": agreement, "kl": 1} for agreement in (0.8, 0.79, 0.82, 0.81)]
    assert Recipe(1, needs_clear_gain=True).kept(curve, positions) == kept
    assert Recipe(1).kept(curve, positions) == 2
