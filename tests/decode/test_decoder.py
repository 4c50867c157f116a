import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from distill.decode.drafters.lookup import LookupDrafter
from distill.decode.sampling import Sampler
from distill.engine.drafting import Drafting
from distill.eval.race import agreement, answer
from distill.llamacpp import Model, open_slot
from tests import tiny
from tests.markov import eager, feed_tree, fixed, model_drafter

GREEDY = Sampler(0, 0)
PROMPT = tiny.TOKENS[:12]


def context(path, size=256):
    return open_slot(Model(path), size, 1)


@pytest.fixture(scope="module")
def target(gguf_of):
    return context(gguf_of("qwen2"))


@pytest.fixture(scope="module")
def drafters(gguf_of):
    return {
        "close": model_drafter(context(gguf_of("qwen2", quant="Q4_0")), 512),
        "poor": model_drafter(context(gguf_of(seed=1)), 512),
        "short": model_drafter(context(gguf_of("qwen2"), 20), 512),
        "padded": model_drafter(context(gguf_of(vocab_size=576)), 512),
        "lookup": LookupDrafter(512),
    }


def assert_greedy(folder_logits, prompt, tokens):
    """Each token is the best, or within a near-tie of it."""
    logits = folder_logits[len(prompt) - 1 :]
    assert (logits.max(1) - logits[np.arange(len(tokens)), tokens]).max() < 0.02


@given(
    kind=st.sampled_from(["close", "poor", "short", "padded", "lookup"]),
    prompt=st.lists(st.integers(5, 12), min_size=1, max_size=30),
    length=st.integers(0, 8),
    most=st.integers(1, 40),
)
def test_greedy_output_is_the_targets(gguf_of, target, drafters, kind, prompt, length, most):
    model = None if kind == "lookup" else drafters[kind]
    proposer = fixed(drafters[kind], length) if length else eager(model)
    tokens = answer(target, prompt, most, GREEDY, proposer).tokens
    assert len(tokens) == most or tokens[-1] in target.model.end_tokens
    assert_greedy(tiny.llamacpp_logits(gguf_of("qwen2"), prompt + tokens[:-1]), prompt, tokens)


def test_plain_decoding_is_transformers_and_a_good_draft_saves_steps(folder_of, target, drafters):
    plain = answer(target, PROMPT, 60, GREEDY, Drafting())
    assert_greedy(
        tiny.transformers_logits(folder_of("qwen2"), PROMPT + plain.tokens[:-1]),
        PROMPT,
        plain.tokens,
    )
    fast = answer(target, PROMPT, 60, GREEDY, fixed(drafters["close"], 3))
    assert fast.tokens == plain.tokens and fast.counts.steps < 0.8 * plain.counts.steps
    assert fast.counts.accepted + fast.counts.steps == len(fast.tokens) - 1


def test_an_end_token_inside_an_accepted_run_ends_the_output(gguf_of):
    target, twin = context(gguf_of("qwen2")), model_drafter(context(gguf_of("qwen2")), 512)
    prompts = [tiny.TOKENS[:n] for n in range(1, 40)]
    prompt = next(
        p for p in prompts if len(set(answer(target, p, 4, GREEDY, Drafting()).tokens)) == 4
    )
    plain = answer(target, prompt, 12, GREEDY, Drafting()).tokens
    target.model.end_tokens = frozenset({plain[3]})
    stopped = answer(target, prompt, 12, GREEDY, fixed(twin, 8))
    assert stopped.tokens == plain[:4] and stopped.counts.accepted == 3


def test_decoding_fills_the_targets_context_and_stops(gguf_of, drafters):
    target = context(gguf_of("gpt2"), 4096)
    target.model.end_tokens = frozenset()
    assert (
        len(answer(target, PROMPT * 40, 1000, GREEDY, fixed(drafters["short"], 4)).tokens)
        == 513 - 480
    )


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_agreement_is_the_overlap_of_transformers_distributions(
    folder_of, gguf_of, target, temperature
):
    tokens = answer(target, PROMPT, 100, Sampler(temperature, 0), Drafting()).tokens
    draft = {"num_hidden_layers": 1}
    drafters = [model_drafter(context(gguf_of("qwen2", **o)), 512) for o in ({}, draft)]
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


@given(st.data())
def test_every_row_of_a_tree_sees_its_own_path_and_only_the_followed_one_stays(
    gguf_of, target, data
):
    target.rewind(0)
    kept, alone = [], context(gguf_of("qwen2"))
    for _ in range(3):
        tokens = data.draw(st.lists(st.integers(5, 511), min_size=1, max_size=16))
        parents = [-1, *(data.draw(st.integers(0, row - 1)) for row in range(1, len(tokens)))]
        paths = [[0]]
        for row, parent in enumerate(parents[1:], 1):
            paths.append([*paths[parent], row])
        for path, logits in zip(paths, feed_tree(target, tokens, parents), strict=True):
            alone.rewind(0)
            assert tiny.error(logits, alone.feed(kept + [tokens[row] for row in path])[0]) < 0.01
        followed = data.draw(st.sampled_from(paths))
        for row in followed[1:]:
            target.follow(row)
        kept += [tokens[row] for row in followed]
        assert target.tokens == kept
