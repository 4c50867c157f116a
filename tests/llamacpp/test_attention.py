"""Our attention against transformers', and against itself in other batches."""

import shutil
from functools import cache

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import distill
from distill.eval.drafting import Drafting
from distill.eval.race import answer
from distill.eval.sampling import Sampler
from distill.llamacpp import Context, Model, kernel
from distill.models import as_gguf
from distill.prompts import built_in_prompts
from distill.template import Template
from tests import tiny
from tests.markov import CheapCosts

SHAPES = [
    {"kind": "llama"},
    {"kind": "gpt2"},
    {"kind": "falcon-7b"},
    {"kind": "qwen3", "head_dim": 256},
    {"kind": "qwen2", "hidden_size": 96, "num_attention_heads": 2},
]
TEXT = np.random.default_rng(1).integers(5, tiny.VOCAB, 300).tolist()
model_of = cache(Model)


@cache
def expected(folder):
    return tiny.transformers_logits(folder, TEXT)


@given(st.sampled_from(SHAPES), st.lists(st.integers(1, 70), min_size=1, max_size=4), st.data())
def test_logits_are_transformers(kind, folder_of, gguf_of, shape, batches, data):
    context = Context(model_of(gguf_of(**shape)), 512, data.draw(st.integers(1, 3)))
    for size in batches:
        rows = slice(len(context.tokens[0]), len(context.tokens[0]) + size)
        logits = context.feed(TEXT[rows], size)
        assert tiny.error(logits, expected(folder_of(**shape))[rows]) < 0.01


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_sequences_of_one_batch_see_only_their_own_text(kind, gguf_of, shape):
    model, texts = model_of(gguf_of(**shape)), [TEXT[:290], TEXT[7:12], TEXT[30:70]]
    together = Context(model, 300, 2, sequences=3)
    together.feed_each({n: text[:-2] for n, text in enumerate(texts)}, 0)
    logits = together.feed_each({n: text[-2:] for n, text in enumerate(texts)})
    for row, text in zip(logits, texts, strict=True):
        assert tiny.error(row, Context(model, 300, 2, own_kernel=False).feed(text)[0]) < 0.01


def test_scores_in_the_thousands_still_pick_one_token(kind, folder_of, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder_of())
    model.model.layers[0].self_attn.q_proj.weight.data *= 5000
    shutil.copytree(folder_of(), folder := tmp_path / "sharp")
    model.save_pretrained(folder, max_shard_size="1MB")
    distill.export_gguf(folder, path := tmp_path / "sharp.gguf", quant="F32")
    errors = map(tiny.error, tiny.llamacpp_logits(path), tiny.transformers_logits(folder))
    assert np.median(list(errors)) < 0.01  # float16 keys can flip a few near-ties


@given(st.sampled_from(SHAPES), st.lists(st.integers(1, 7), min_size=2, max_size=6), st.randoms())
def test_trees_give_the_logits_of_plain_steps_bit_for_bit(kind, gguf_of, shape, depths, rng):
    model, start = model_of(gguf_of(quant="Q8_0", **shape)), 0
    plain, drafted = Context(model, 256, 1), Context(model, 256, 2)
    for depth in depths:
        tokens, parents, path = [TEXT[start]], [-1], [0]
        for token in TEXT[start + 1 : start + depth]:
            pair = rng.sample([token, 3], 2)  # the wrong guess leaves a hole for later tokens
            parents += [path[-1]] * 2
            path.append(len(tokens) + pair.index(token))
            tokens += pair
        logits = drafted.feed_tree(tokens, parents)
        for row in path:
            assert np.array_equal(logits[row], plain.feed([tokens[row]])[0])
            if row:
                drafted.follow(row)
        start += depth


def test_a_real_models_greedy_answer_is_the_same_with_a_draft(kind, pretrained):
    target = Context(Model(as_gguf(pretrained("smollm2-135m"))), 1024, 2)
    drafting = Drafting(target, target.model, 1024, 2)
    drafting.controller.costs = CheapCosts()
    prompt = Template(target.model).encode(built_in_prompts()[0].messages)
    target.feed(prompt[:-1], 0)
    plain, drafted = (
        answer(target, prompt, 48, Sampler(0, 0), drafting.proposer(n)) for n in (0, None)
    )
    assert plain.tokens == drafted.tokens
    assert drafted.counts.drafted > drafted.counts.drafted_at.total()


@pytest.mark.parametrize("size, ours", [(64, True), (40, False), (272, False)])
def test_flash_attention_is_on_only_where_ours_takes_its_place(kind, gguf_of, size, ours):
    assert kernel.attends(Model(gguf_of("qwen3", head_dim=size)).file) == ours
