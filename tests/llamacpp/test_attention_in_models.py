"""Whole models on our attention, against transformers, and against themselves in other batches."""

import shutil
from functools import cache

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import distill
from distill.llamacpp import Model, feed_each, open_apart, open_slot
from distill.llamacpp.devices.offload import Offload
from tests import tiny

SHAPES = [
    {"kind": "llama"},
    {"kind": "gpt2"},
    {"kind": "falcon-7b"},
    {"kind": "qwen3", "head_dim": 256},
    {"kind": "qwen2", "hidden_size": 96, "num_attention_heads": 2},
]
TEXT = np.random.default_rng(1).integers(5, tiny.VOCAB, 300).tolist()


@cache
def expected(folder):
    return tiny.transformers_logits(folder, TEXT)


@given(st.sampled_from(SHAPES), st.lists(st.integers(1, 70), min_size=1, max_size=4), st.data())
def test_logits_are_transformers(kind, folder_of, gguf_of, shape, batches, data):
    context = open_slot(Model(gguf_of(**shape)), 512, data.draw(st.integers(1, 3)))
    for size in batches:
        rows = slice(len(context.tokens), len(context.tokens) + size)
        logits = context.feed(TEXT[rows], size)
        assert tiny.error(logits, expected(folder_of(**shape))[rows]) < 0.01


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_sequences_of_one_batch_see_only_their_own_text(kind, gguf_of, shape):
    path, texts = gguf_of(**shape), [TEXT[:290], TEXT[7:12], TEXT[30:70]]
    slots = open_apart(Model(path), 300, 2, 3)
    feed_each({slot: text[:-2] for slot, text in zip(slots, texts, strict=True)}, 0)
    logits = feed_each({slot: text[-2:] for slot, text in zip(slots, texts, strict=True)})
    for row, text in zip(logits, texts, strict=True):
        assert (
            tiny.error(row, open_slot(Model(path, own_kernel=False), 300, 2).feed(text)[0]) < 0.01
        )
        assert np.array_equal(row, open_slot(Model(path), 300, 2).feed(text)[0])


@pytest.mark.parametrize("cache_type", ["q8_0", "q4_0"])
def test_a_quantised_cache_gives_the_same_bits_in_any_batch(kind, folder_of, gguf_of, cache_type):
    path, offload = gguf_of("qwen3", head_dim=256), Offload(cache_type=cache_type)
    whole, apart = (open_slot(Model(path, offload=offload), 512, n) for n in (1, 2))
    logits = whole.feed(TEXT, len(TEXT))
    batches = [batch.tolist() for batch in np.split(np.array(TEXT), [1, 2, 5, 40, 41, 260])]
    assert np.array_equal(np.vstack([apart.feed(b, len(b)).copy() for b in batches]), logits)
    stock = open_slot(Model(path, offload=offload, own_kernel=False), 512, 1).feed(TEXT, len(TEXT))
    exact = expected(folder_of("qwen3", head_dim=256))
    assert tiny.error(logits, exact) < 1.15 * tiny.error(stock, exact)


def test_scores_in_the_thousands_still_pick_one_token(kind, folder_of, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder_of())
    model.model.layers[0].self_attn.q_proj.weight.data *= 5000
    shutil.copytree(folder_of(), folder := tmp_path / "sharp")
    model.save_pretrained(folder, max_shard_size="1MB")
    distill.export_gguf(folder, path := tmp_path / "sharp.gguf", quant="F32")
    errors = map(tiny.error, tiny.llamacpp_logits(path), tiny.transformers_logits(folder))
    assert np.median(list(errors)) < 0.01  # float16 keys can flip a few near-ties
