"""A DSpark draft that we train is the one that llama.cpp runs."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distill
from distill.compute.fitting import logistic
from distill.decode.sampling import Guess, Sampler
from distill.engine.drafting import Speculating
from distill.families.shape import MASK_TOKEN
from distill.formats.gguf_file import GGUFFile
from distill.formats.samples import Role
from distill.llamacpp import Model, open_slot
from distill.llamacpp.contexts.passes import alone
from distill.methods import METHODS
from distill.methods.dflash.blocks import Blocks
from distill.train.batches import Batch
from tests import tiny
from tests.heads import assert_greedy_output_is_the_targets
from tests.runs import kept_states


class Logits(Sampler):
    def guess(self, logits):
        self.last = logits.copy()
        return Guess({0: 1.0})


@pytest.fixture(scope="module")
def run(gguf_of, tmp_path_factory):
    out = tmp_path_factory.mktemp("dspark")
    distill.run(gguf_of(), method="dspark", tokens="8k", quant="F32", out=out, until="export")
    return out


@pytest.fixture(scope="module")
def loaded(run, gguf_of):
    target = open_slot(Model(gguf_of()), 400, 1)
    return target, Speculating.of(Model(run / "draft.gguf"), [target], 1)


@pytest.mark.parametrize("anchor", [3, 60])
@pytest.mark.parametrize("here", [False, True])
def test_every_place_has_llama_cpps_logits_and_confidence(run, gguf_of, monkeypatch, anchor, here):
    """The text is not the block's own best line, so the Markov head's token is swapped."""
    monkeypatch.setattr("distill.methods.dflash.drafter.is_scored_here", lambda head: here)
    target, samples = open_slot(Model(gguf_of()), 400, 1), kept_states(run, 3 * 128)
    drafting = Speculating.of(Model(run / "draft.gguf"), [target], 1)
    sample = max(samples, key=len)[:90].copy()
    monkeypatch.setattr("distill.train.learner.compute_dtype", lambda device: torch.float32)
    monkeypatch.setattr("distill.methods.dflash.blocks._TOGETHER", (2, 2))
    learner = METHODS["dspark"].learner(run / "student", torch.device("cpu"), 0)
    batch = Batch([samples[1][:50], sample], Role.GIVEN)
    anchors = np.array([20, 51, 52, 50 + anchor, 51 + anchor])
    blocks = Blocks(batch, anchors, np.array([2, 1, 5, 7, 3]))
    with torch.no_grad():
        states = learner._final_states(blocks)[8:15]
        expected = learner._mixed(states) @ learner._head.T
        weight, bias = (learner.tensors[f"confidence.{kind}"] for kind in ("weight", "bias"))
        confidence = (states @ weight.T + bias)[:, 0].numpy()
    tokens, drafter, sampler = sample["token"].tolist(), drafting.models[0], Logits(0, 0)
    target.rewind(0)
    target.feed(tokens[:anchor])
    drafter.draft_at_most(7)
    drafter.align([], 0)
    found = []
    for place, wanted in enumerate(expected.numpy()):
        found.append(alone(drafter.guess(tokens[: anchor + 1 + place], sampler)).log_odds)
        assert tiny.error(sampler.last[learner.weights.draft_ids()], wanted) < 0.05
    assert np.allclose(found, confidence, atol=0.1 * confidence.std() + 0.01) and confidence.std()
    assert alone(drafter.guess(tokens[: anchor + 8], sampler)) is None


@given(
    prompt=st.lists(st.integers(5, 12), min_size=1, max_size=200),
    length=st.integers(0, 9),
    most=st.integers(1, 30),
)
def test_greedy_output_is_the_targets(loaded, prompt, length, most):
    assert_greedy_output_is_the_targets(loaded, prompt, length, most)


def test_it_keeps_its_mask_beside_a_target_that_has_another(run, gguf_of, tmp_path):
    target = tiny.with_keys(gguf_of(), tmp_path / "target.gguf", {MASK_TOKEN: 9})
    for source in (run / "student", run / "draft.gguf"):
        distill.export_gguf(source, out := tmp_path / f"{source.name}.gguf", match=target)
        assert GGUFFile(out).get(MASK_TOKEN) == tiny.VOCAB - 1


def test_a_logistic_fit_finds_the_true_weights():
    torch.manual_seed(0)
    inputs, weights = 3 + 2 * torch.randn(20_000, 4), torch.tensor([0.5, -0.25, 0, 0.1])
    weight, bias = logistic(inputs, (inputs @ weights - 1).sigmoid())
    assert torch.allclose(weight[0], weights, atol=0.01) and abs(float(bias) + 1) < 0.03
