"""A student trains on samples that are laid end to end. transformers takes them one by one."""

import numpy as np
import pytest
import torch
import transformers

from distill.formats.samples import Role
from distill.methods.prune.gain import tune_gain
from distill.train import model
from distill.train.attention import attend_within
from distill.train.model import ModelLearner
from tests import tiny

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def exact(monkeypatch):
    monkeypatch.setattr("distill.train.learner.compute_dtype", lambda device: torch.float32)


def labelled(lengths):
    samples = [own[:n] for own, n in zip(tiny.samples(len(lengths), 512), lengths, strict=True)]
    for sample in samples:
        sample["role"][:5] = Role.GIVEN
        sample["top"][:, 0] = np.roll(sample["token"], -1)
    return samples


def learnt(folder, samples, **options):
    learner = ModelLearner(folder, CPU, **options)
    learner.use_loss("ce")
    loss = learner.learn(samples, np.random.default_rng(0))
    return loss, {name: weight.grad for name, weight in learner.trained.items()}


@pytest.mark.parametrize("kind", sorted(tiny.CONFIGS))
def test_the_loss_and_the_gradients_are_transformers(folder_of, monkeypatch, kind):
    monkeypatch.setattr("distill.train.loss.clipped_by_token", lambda gradient: gradient)
    samples = labelled([40, 7, 70])
    loss, gradients = learnt(folder_of(kind), samples, frozen_layers=1)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder_of(kind))
    rows = np.concatenate([sample[5:] for sample in samples])
    hidden = [stock.base_model(torch.tensor([own["token"].tolist()]))[0][0, 5:] for own in samples]
    logits = stock.lm_head(torch.cat(hidden)) / getattr(stock.config, "logits_scaling", 1)
    wanted = torch.nn.functional.cross_entropy(logits, torch.tensor(rows["top"][:, 0].tolist()))
    wanted.backward()
    assert loss.item() == pytest.approx(wanted.item(), rel=1e-4)
    for name, gradient in gradients.items():
        theirs = stock.get_parameter(name).grad
        assert (gradient - theirs).norm() < 1e-3 * theirs.norm() + 1e-6, name


def test_a_long_batch_keeps_few_activations_and_learns_the_same(folder_of, monkeypatch):
    def kept_bytes():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.nbytes) or x, lambda x: x
        ):
            gradients = learnt(folder_of(), labelled([500] * 5))[1]
        return sum(sizes), gradients

    few, recomputed = kept_bytes()
    monkeypatch.setattr(model, "_MOST_KEPT", 10_000)
    many, kept = kept_bytes()
    assert few < many / 5 and all(recomputed[name].allclose(kept[name]) for name in kept)


@pytest.mark.parametrize("length", [1, 128, 300])
@pytest.mark.parametrize("window", [0, 50])
def test_attention_in_blocks_is_torchs(length, window):
    torch.manual_seed(length)
    given = [torch.randn(length, heads, 32).bfloat16().requires_grad_() for heads in (6, 2, 2)]
    slope, results = torch.randn(length, 6, 32), []
    for inputs in (given, [x.float() for x in given]):
        output = attend_within(*inputs, [length], window).float()
        results.append([output, *torch.autograd.grad(output, given, slope)])
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() <= 0.02 * theirs.norm() + 1e-3


@pytest.mark.parametrize("gain", [1, 2, 4])
def test_a_student_that_is_its_teacher_but_quieter_gets_its_gain_back(folder_of, gain):
    text, channels = labelled([96] * 3), slice(8, 24)
    for own in text:
        own["top"][:, 0] = tiny.transformers_logits(folder_of(), own["token"].tolist()).argmax(-1)
    student = ModelLearner(folder_of(), CPU)
    teachers = student.final_gain.detach().clone()
    with torch.no_grad():
        student.final_gain[channels] /= gain
    assert tune_gain(student, channels, text) == (gain, 1)
    assert torch.equal(student.final_gain, teachers)
