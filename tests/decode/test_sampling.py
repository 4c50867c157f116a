"""In every mode, sampled answers have the target's distribution."""

from collections import Counter

import numpy as np
import pytest
from scipy.special import softmax

from distill.decode import sampling
from distill.decode.chain_sampler import ChainSampler
from distill.decode.drafters.lookup import LookupDrafter
from distill.decode.sampling import Sampler
from distill.decode.speculation import Speculation
from distill.eval.race import answer
from distill.llamacpp import Model, open_slot
from distill.llamacpp.chain import Sampling
from tests import tiny
from tests.markov import (
    eager,
    fixed,
    markov,
    model_drafter,
    pooled_p_value,
)

TARGET, DRAFT = (np.random.default_rng(seed).normal(0, 0.7, (4, 4)) for seed in (0, 1))
PROMPT = [0, 0, 1, 0, 2, 0, 3, 0]
MODES = {
    "fixed": lambda model: fixed(model, 2),
    "fixed lookup": lambda model: fixed(LookupDrafter(4), 2),
    "lookup tree": lambda model: eager(None),
    "merged chain": lambda model: eager(model, branches=False),
    "merged tree": lambda model: eager(model),
}


def joint_p_value(mode, sampler, p, draws=4000):
    """Of four sampled tokens' joint distribution, against the exact one."""
    target, proposer = markov(TARGET), MODES[mode](model_drafter(markov(DRAFT)))
    answers = [answer(target, PROMPT, 4, sampler, proposer) for _ in range(draws)]
    counts = sum((made.counts for made in answers), Speculation())
    assert counts.accepted > draws / 10
    assert (counts.drafted > counts.drafted_at.total()) == (mode == "merged tree")
    seen, exact = (
        Counter(tuple(a.tokens) for a in answers),
        np.einsum("a,ab,bc,cd->abcd", p[0], p, p, p),
    )
    return pooled_p_value(np.array([seen[key] for key in np.ndindex(exact.shape)]), exact.ravel())


@pytest.mark.parametrize("mode", MODES)
def test_sampling_has_the_targets_distribution(mode, monkeypatch):
    p = softmax(TARGET / 0.9, 1)
    assert joint_p_value(mode, Sampler(0.9, 1), p) > 0.01
    if "lookup" not in mode:  # which draws nothing
        monkeypatch.setattr(sampling, "residual", lambda p, q: p)
        assert joint_p_value(mode, Sampler(0.9, 1), p) < 1e-6


@pytest.mark.parametrize("repeatable", [False, True])
@pytest.mark.parametrize("mode", ["fixed", "merged tree"])
def test_so_has_sampling_through_llamacpps_filters(mode, repeatable, monkeypatch):
    settings = Sampling(0.9, top_k=3, top_p=1, min_p=0, seed=1)
    sampler = ChainSampler(markov(TARGET).model, settings, repeatable=repeatable, seed=1)
    p = softmax(np.where(TARGET.min(1, keepdims=True) < TARGET, TARGET / 0.9, -np.inf), 1)
    assert joint_p_value(mode, sampler, p) > 0.01
    if not repeatable:
        monkeypatch.setattr(sampling, "residual", lambda p, q: p)
        assert joint_p_value(mode, sampler, p) < 1e-6


def test_sampling_on_llamacpp_has_transformers_distribution(folder_of, gguf_of, monkeypatch):
    """The second token is the first that a draft proposes."""
    one_layer, temperature, prompt = {"num_hidden_layers": 1}, 0.5, tiny.TOKENS[:12]
    target = open_slot(Model(gguf_of("qwen2", **one_layer)), 256, 1)
    poor = model_drafter(open_slot(Model(gguf_of(seed=1, **one_layer)), 256, 1), 512)
    logits = tiny.transformers_logits(folder_of("qwen2", **one_layer), [*prompt, 7])[-1]

    class FirstTokenFixed(Sampler):
        def choose(self, logits, draw):
            return super().choose(logits, draw) if draw else 7

    def p_value():
        sampler, proposer = FirstTokenFixed(temperature, 0), fixed(poor, 1)
        tokens = [answer(target, prompt, 3, sampler, proposer).tokens[1] for _ in range(2500)]
        return pooled_p_value(
            np.bincount(tokens, minlength=512), softmax(logits.astype(float) / temperature)
        )

    assert p_value() > 0.01
    monkeypatch.setattr(sampling, "residual", lambda p, q: p)
    assert p_value() < 1e-4
