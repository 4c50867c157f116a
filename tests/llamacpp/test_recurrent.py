"""Hybrid and recurrent models, with llama.cpp's snapshots and with our checkpoints."""

import llama_cpp
import numpy as np
import pytest

import distill
from distill.decode.sampling import Sampler
from distill.engine.drafting import Drafting, Speculating
from distill.engine.drafts import load
from distill.eval.race import answer
from distill.llamacpp import Model, open_plain, open_slot
from tests import tiny
from tests.markov import feed_tree
from tests.stock import StockLlama

KINDS = ["qwen35", "lfm2", "granitehybrid", "mamba"]
GREEDY = Sampler(0, 0)


@pytest.fixture(params=KINDS)
def path(request, converted):
    return converted / f"{request.param}.gguf"


def text(seed, length):
    return np.random.default_rng(seed).integers(5, tiny.VOCAB, length).tolist()


def test_any_order_of_feeding_and_rewinding_gives_a_fresh_contexts_logits(path):
    model, rng = Model(path), np.random.default_rng(0)
    context, fresh = open_slot(model, 2048, 1), open_plain(model, 2048, 1)
    for step in range(60):
        for action in rng.integers(5, size=3):
            held, seed = len(context.tokens), [step, action]
            if action == 0:
                context.feed(text(seed, rng.choice([1, 3, 40, 600]) if held < 900 else 1))
            elif action == 1:
                context.rewind(max(held - rng.choice([1, 2, 9, 70, 900]), 0))
            elif action == 2:
                context.mark()
            else:
                chain = text(seed, rng.choice([1, 2, 5, 8, 12]))
                feed_tree(context, chain, list(range(-1, len(chain) - 1)))
                for row in range(1, rng.integers(len(chain)) + 1):
                    context.follow(row)
        logits = context.feed([9]).copy()
        fresh.rewind(0)
        assert tiny.error(logits, fresh.feed(context.tokens)) < 0.01, step


def test_a_tree_is_refused(path):
    with pytest.raises(ValueError, match="can't hold"):
        feed_tree(open_slot(Model(path), 64, 1), [5, 6, 7], [-1, 0, 0])


def test_an_interrupted_prompt_leaves_a_sound_state(path, monkeypatch):
    model = Model(path)
    context, prompt = open_slot(model, 1024, 1), text(0, 900)
    context.feed(prompt[:100])
    process = llama_cpp.llama_process

    def interrupted(*arguments):
        process(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llama_cpp, "llama_process", interrupted)
        context.feed(prompt[100:])
    assert context.tokens == prompt[: len(context.tokens)]
    logits = context.feed(prompt[len(context.tokens) :])
    assert tiny.error(logits, open_slot(model, 1024, 1).feed(prompt)) < 0.01


@pytest.mark.parametrize("length", [None, 3, 12])
@pytest.mark.parametrize("draft", ["qwen3", "lfm2", "granitehybrid"])
def test_drafting_changes_no_greedy_token(path, converted, draft, length):
    target = open_slot(Model(path), 512, 1)
    drafting = Speculating.of(load(converted / f"{draft}.gguf", 0), [target], 1)
    accepted = drafted = 0
    for seed in range(3):
        plain = answer(target, text(seed, 30), 60, GREEDY, Drafting())
        made = answer(target, text(seed, 30), 60, GREEDY, drafting, length)
        assert made.tokens == plain.tokens
        accepted, drafted = accepted + made.counts.accepted, drafted + made.counts.drafted
    if length and draft == path.stem:
        assert accepted == drafted > 0
    elif length:
        assert 0 < accepted < drafted


@pytest.mark.parametrize("draft", [None, "lookup"])
def test_llama_answers_as_the_stock_class_and_reuses_prefixes(path, draft):
    options = {"n_ctx": 1024, "verbose": False}
    ours, stock = (
        distill.Llama(path, draft_model=draft, **options),
        StockLlama(str(path), **options),
    )
    system = text(0, 300)
    reused = []
    for prompt in [system + text(seed, 40) for seed in (1, 1, 2, 3)]:
        stock.reset()
        texts = (llama(prompt, max_tokens=24, temperature=0)["choices"] for llama in (ours, stock))
        assert next(texts) == next(texts)
        reused.append(ours.speculation.reused_tokens)
    assert reused == [0, 324, 0, 300]

    state, held = ours.save_state(), ours._input_ids.tolist()
    following = ours.sample(temp=0)
    ours(text(4, 50), max_tokens=8)
    ours.load_state(state)
    assert next(ours.generate(held, temp=0)) == following


@pytest.mark.parametrize(
    ("kind", "method"),
    [("qwen35", "eagle3"), ("granitehybrid", "eagle3"), ("mamba", "eagle3"), ("mamba", "medusa")],
)
def test_it_teaches_a_head(converted, kind, method, few_prompts, tmp_path):
    target = converted / f"{kind}.gguf"
    with few_prompts.open("a") as file:  # A random model's agreement varies much by prompt.
        file.writelines(
            f"Tell me of {thing}.\n" for thing in ("rain", "a fox", "ships", "tea", "May", "glass")
        )
    options = {"tokens": "4k", "quant": "F16", "prompts": few_prompts}
    report = distill.run(target, method=method, out=tmp_path / "run", **options)
    own = report["drafts"][0]
    assert own["kind"] == method
    assert own["identical"] == 1
    assert own["agreement"] > 0.3
