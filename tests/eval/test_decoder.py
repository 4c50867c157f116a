from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import chisquare

from distill.eval import sampling
from distill.eval.decoder import Answer, decode
from distill.eval.drafters.lookup import LookupDrafter
from distill.eval.drafters.model import ModelDrafter
from distill.eval.race import agreement
from distill.eval.sampling import Sampler
from distill.llamacpp import Context, Model
from tests import tiny

GREEDY = Sampler(0, 0)
PROMPT = tiny.TOKENS[:12]


def context(path, size=256):
    return Context(Model(path), size, 1)


def answer(*arguments):
    return Answer.timed(decode(*arguments))


@pytest.fixture(scope="module")
def target(gguf_of):
    return context(gguf_of("qwen2"))


@pytest.fixture(scope="module")
def drafters(gguf_of):
    return {
        "close": ModelDrafter(context(gguf_of("qwen2", quant="Q4_0")), 512),
        "poor": ModelDrafter(context(gguf_of(seed=1)), 512),
        "short": ModelDrafter(context(gguf_of("qwen2"), 20), 512),
        "padded": ModelDrafter(context(gguf_of(vocab_size=576)), 512),
        "lookup": LookupDrafter(512),
    }


def assert_greedy(folder_logits, prompt, tokens):
    """Each token is the best, or within a near-tie of it."""
    logits = folder_logits[len(prompt) - 1 :]
    assert (logits.max(1) - logits[np.arange(len(tokens)), tokens]).max() < 0.02


@given(
    kind=st.sampled_from(["close", "poor", "short", "padded", "lookup"]),
    prompt=st.lists(st.integers(5, 12), min_size=1, max_size=30),
    length=st.integers(1, 8),
    most=st.integers(1, 40),
)
def test_greedy_output_is_the_targets(gguf_of, target, drafters, kind, prompt, length, most):
    tokens = answer(target, prompt, most, GREEDY, drafters[kind], length).tokens
    assert len(tokens) == most or tokens[-1] in target.model.end_tokens
    assert_greedy(tiny.llamacpp_logits(gguf_of("qwen2"), prompt + tokens[:-1]), prompt, tokens)


def test_plain_decoding_is_transformers_and_a_good_draft_saves_steps(folder_of, target, drafters):
    plain = answer(target, PROMPT, 60, GREEDY)
    assert_greedy(
        tiny.transformers_logits(folder_of("qwen2"), PROMPT + plain.tokens[:-1]),
        PROMPT,
        plain.tokens,
    )
    fast = answer(target, PROMPT, 60, GREEDY, drafters["close"], 3)
    assert fast.tokens == plain.tokens and len(fast.steps) < 0.8 * len(plain.steps)
    assert sum(step.accepted + 1 for step in fast.steps) == len(fast.tokens) - 1


def test_an_end_token_inside_an_accepted_run_ends_the_output(gguf_of):
    target, twin = context(gguf_of("qwen2")), ModelDrafter(context(gguf_of("qwen2")), 512)
    prompts = [tiny.TOKENS[:n] for n in range(1, 40)]
    prompt = next(p for p in prompts if len(set(answer(target, p, 4, GREEDY).tokens)) == 4)
    plain = answer(target, prompt, 12, GREEDY).tokens
    target.model.end_tokens = frozenset({plain[3]})
    stopped = answer(target, prompt, 12, GREEDY, twin, 8)
    assert stopped.tokens == plain[:4] and stopped.steps[0].accepted == 3


def test_decoding_fills_the_targets_context_and_stops(gguf_of, drafters):
    target = context(gguf_of("gpt2"), 4096)
    target.model.end_tokens = frozenset()
    assert len(answer(target, PROMPT * 40, 1000, GREEDY, drafters["short"], 4).tokens) == 513 - 480


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_agreement_is_the_overlap_of_transformers_distributions(
    folder_of, gguf_of, target, temperature
):
    tokens = answer(target, PROMPT, 100, Sampler(temperature, 0)).tokens
    draft = {"num_hidden_layers": 1}
    drafters = [ModelDrafter(context(gguf_of("qwen2", **o)), 512) for o in ({}, draft)]
    twin, other = agreement(target, drafters, PROMPT, tokens, temperature)
    p, q = (
        softmax(
            tiny.transformers_logits(folder_of("qwen2", **o), PROMPT + tokens[:-1])[
                len(PROMPT) - 1 :
            ]
            / (temperature or 1e-6),
            1,
        )
        for o in ({}, draft)
    )
    assert twin.mean() > 0.97
    assert other.mean() == pytest.approx(np.minimum(p, q).sum(1).mean(), abs=0.015)


class Markov:
    """A stand-in for a context: four tokens, each row of logits depending on the last one."""

    size, vocab_size, end_tokens = 64, 4, frozenset()

    def __init__(self, seed):
        self.model, self.tokens = self, [[]]
        self.logits = np.random.default_rng(seed).normal(0, 0.7, (4, 4)).astype(np.float32)

    def feed(self, tokens, outputs):
        self.tokens[0] += tokens
        return self.logits[tokens[len(tokens) - outputs :]]

    def rewind(self, length):
        del self.tokens[0][length:]


def joint_p_value(kind):
    """Of four sampled tokens' joint distribution, against the exact one."""
    target, sampler, prompt, draws = Markov(0), Sampler(0.9, 1), [0, 0, 1, 0, 2, 0, 3, 0], 8000
    drafter = LookupDrafter(4) if kind == "lookup" else ModelDrafter(Markov(1), 4)
    seen = Counter(
        tuple(answer(target, prompt, 4, sampler, drafter, 2).tokens) for _ in range(draws)
    )
    p = softmax(target.logits.astype(float) / 0.9, 1)
    exact = np.einsum("a,ab,bc,cd->abcd", p[0], p, p, p)
    return pooled_p_value(np.array([seen[key] for key in np.ndindex(exact.shape)]), exact.ravel())


def pooled_p_value(counts, probs):
    expected = probs / probs.sum() * counts.sum()
    rare = expected < 5
    return chisquare(*(np.append(x[~rare], x[rare].sum()) for x in (counts, expected))).pvalue


@pytest.mark.parametrize("kind", ["model", "lookup"])
def test_sampling_has_the_targets_distribution(kind, monkeypatch):
    assert joint_p_value(kind) > 0.01
    monkeypatch.setattr(sampling, "residual", lambda p, q: p)
    assert joint_p_value(kind) < 1e-6


def test_sampling_on_llamacpp_has_transformers_distribution(folder_of, gguf_of, monkeypatch):
    """The second token is the first that a draft proposes."""
    one_layer, temperature = {"num_hidden_layers": 1}, 0.5
    target = context(gguf_of("qwen2", **one_layer))
    target.model.end_tokens = frozenset()
    poor = ModelDrafter(context(gguf_of(seed=1, **one_layer)), 512)
    logits = tiny.transformers_logits(folder_of("qwen2", **one_layer), [*PROMPT, 7])[-1]

    class FirstTokenFixed(Sampler):
        def verify(self, proposal, logits):
            return super().verify(proposal, logits) if proposal.tokens else [7]

    def p_value():
        sampler = FirstTokenFixed(temperature, 0)
        tokens = [answer(target, PROMPT, 3, sampler, poor, 1).tokens[1] for _ in range(2500)]
        return pooled_p_value(
            np.bincount(tokens, minlength=512), softmax(logits.astype(float) / temperature)
        )

    assert p_value() > 0.01
    monkeypatch.setattr(sampling, "residual", lambda p, q: p)
    assert p_value() < 1e-4
