"""Our attention against float64 and transformers, and against itself in other batches."""

import shutil
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

import distill
from distill.llamacpp import Model, feed_each, open_apart, open_slot
from tests import tiny
from tests.llamacpp.graph import Graph, call

SHAPES = [
    {"kind": "llama"},
    {"kind": "gpt2"},
    {"kind": "falcon-7b"},
    {"kind": "qwen3", "head_dim": 256},
    {"kind": "qwen2", "hidden_size": 96, "num_attention_heads": 2},
]
TEXT = np.random.default_rng(1).integers(5, tiny.VOCAB, 300).tolist()


class Problem:
    """Any token may see any of the cells."""

    def __init__(self, rng, tokens, kv_heads, group, widths, sharpness, size, cap, alibi, sinks):
        self.q = rng.normal(0, sharpness, (kv_heads * group, tokens, widths[0])).astype("f4")
        self.k = rng.normal(0, 1, (kv_heads, 256, widths[0])).astype("f2")
        self.v = (rng.uniform(-1, 1, (kv_heads, 256, widths[1])) * size).astype("f2")
        seen = rng.random((tokens, 256)) < rng.random((tokens, 1)) ** 3
        seen[np.arange(tokens), rng.integers(256, size=tokens)] = True
        distances = -rng.integers(30, size=seen.shape) * bool(alibi)
        self.mask = np.where(seen, distances, -np.inf).astype("f2")
        self.sinks = rng.normal(0, 2, len(self.q)).astype("f4") if sinks else None
        self.scale, self.cap, self.alibi, self.group = widths[0] ** -0.5, cap, alibi, group

    def solve(self, kind, threads, tokens=slice(None), cells=slice(None)):
        graph = Graph()
        arrays = self.q[:, tokens], self.k[:, cells], self.v[:, cells], self.mask[tokens][:, cells]
        node = graph.op(
            "flash_attn_ext", *map(graph.tensor, arrays), self.scale, self.alibi, self.cap
        )
        if self.sinks is not None:
            call("ggml_flash_attn_ext_add_sinks", node, graph.tensor(self.sinks))
        return graph.compute(node, threads, kind)[0]

    def exact(self):
        k, v = (x.astype(float).repeat(self.group, 0) for x in (self.k, self.v))
        scores = self.q @ k.transpose(0, 2, 1) * self.scale
        if self.cap:
            scores = self.cap * np.tanh(scores / self.cap)
        slopes = build_alibi_tensor(torch.ones(1, 2), len(self.q), torch.float64)[:, :, 1:].numpy()
        scores += self.mask * (slopes if self.alibi else 1)
        sinks = np.full(len(self.q), -np.inf) if self.sinks is None else self.sinks
        scores = np.dstack([scores, np.broadcast_to(sinks[:, None], scores.shape[:2])])
        return (softmax(scores, -1)[..., :-1] @ v).transpose(1, 0, 2)


problems = st.builds(
    Problem,
    rng=st.integers(0, 1 << 30).map(np.random.default_rng),
    tokens=st.integers(1, 70),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 7),
    widths=st.sampled_from([(16, 16), (64, 64), (80, 80), (192, 128), (576, 512)]),
    sharpness=st.sampled_from([0, 1, 30]),
    size=st.sampled_from([1e-4, 1, 65000]),
    cap=st.sampled_from([0.0, 5.0]),
    alibi=st.sampled_from([0.0, 8.0]),
    sinks=st.booleans(),
)


@given(problems, st.integers(1, 8))
def test_it_gives_the_float_result(kind, problem, threads):
    error = np.abs(problem.solve(kind, threads) - problem.exact()).max()
    assert error < 1e-4 * float(problem.v.max())


@given(problems, st.integers(1, 8), st.permutations(range(256)))
def test_bits_depend_on_neither_the_batch_nor_the_order_of_cells(kind, problem, threads, order):
    together = problem.solve(kind, 1)
    assert np.array_equal(problem.solve(kind, threads, cells=order), together)
    assert np.array_equal(problem.solve(kind, threads, tokens=slice(-1, None)), together[-1:])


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


def test_scores_in_the_thousands_still_pick_one_token(kind, folder_of, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder_of())
    model.model.layers[0].self_attn.q_proj.weight.data *= 5000
    shutil.copytree(folder_of(), folder := tmp_path / "sharp")
    model.save_pretrained(folder, max_shard_size="1MB")
    distill.export_gguf(folder, path := tmp_path / "sharp.gguf", quant="F32")
    errors = map(tiny.error, tiny.llamacpp_logits(path), tiny.transformers_logits(folder))
    assert np.median(list(errors)) < 0.01  # float16 keys can flip a few near-ties
