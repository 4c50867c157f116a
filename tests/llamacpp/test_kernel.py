"""Our products against llama.cpp's own, which it must equal bit for bit."""

import ctypes
import os
import subprocess
import sys
from functools import cache
from unittest import mock

import llama_cpp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distill
from distill.llamacpp import Context, Model, amx, kernel
from distill.models import as_gguf
from tests import tiny

pytestmark = pytest.mark.skipif(not kernel.suitable(), reason="the kernel is not used here")

SHAPES = [
    {"kind": "llama"},
    {"kind": "gpt2"},
    {"kind": "falcon-40b"},
    {"kind": "qwen2", "hidden_size": 96, "num_attention_heads": 2, "vocab_size": 517},
    {"kind": "llama", "intermediate_size": 9248, "num_hidden_layers": 1},  # tokens go in groups
]
model_of = cache(Model)


@pytest.fixture
def taken(monkeypatch):
    """Gets an entry for each operation that the kernel takes over."""
    nodes, take_over = [], kernel._callback(kernel.suitable()[0])

    @llama_cpp.ggml_backend_sched_eval_callback
    def watch(node, asking, data):
        before = ctypes.string_at(node, 128)
        wanted = take_over(node, asking, data)
        if ctypes.string_at(node, 128) != before:
            nodes.append(node)
        return wanted

    monkeypatch.setattr(kernel, "_callback", lambda kind: watch)
    return nodes


def assert_same_logits(model, batches, threads):
    with mock.patch.object(kernel, "attends", return_value=False):
        ours, stock = (Context(model, 256, threads, own_kernel=own) for own in (True, False))
    rng = np.random.default_rng(0)
    for size in batches:
        tokens, outputs = rng.integers(5, tiny.VOCAB, size).tolist(), int(rng.integers(size + 1))
        assert np.array_equal(ours.feed(tokens, outputs), stock.feed(tokens, outputs))
    assert np.array_equal(ours.feed([7]), stock.feed([7]))


@given(
    st.sampled_from(SHAPES),
    st.sampled_from(["Q8_0", "Q4_0"] if amx.in_use() else ["Q8_0"]),
    st.lists(st.integers(1, 40), min_size=1, max_size=3),
    st.integers(1, 3),
)
def test_logits_are_the_same_for_any_shape(kind, gguf_of, shape, quant, batches, threads):
    assert_same_logits(model_of(gguf_of(quant=quant, **shape)), batches, threads)


def test_logits_are_the_same_for_a_real_model(kind, pretrained):
    assert_same_logits(Model(as_gguf(pretrained("smollm2-135m"))), range(1, 18), 2)


@pytest.mark.parametrize(
    "quant, switch, products, attentions",
    [("Q8_0", "", 4 * 7 + 1, 4), ("Q8_0", "off", 0, 0), ("F16", "", 0, 4)],
)
def test_it_takes_each_q8_product_and_flash_attention_and_nothing_else(
    gguf_of, taken, monkeypatch, quant, switch, products, attentions
):
    monkeypatch.setenv(kernel.SWITCH, switch)
    Context(Model(gguf_of(quant=quant)), 64, 1).feed([5, 6])
    assert len(taken) == products + attentions
    distill.Llama(gguf_of(quant=quant), verbose=False).eval([5, 6])
    assert len(taken) == 2 * products + attentions


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "'"])
def test_without_a_compiler_it_says_so_once_and_goes_on(gguf_of, tmp_path, compiler):
    path = gguf_of(quant="Q8_0")
    script = (
        "import sys, distill;"
        "llama = distill.Llama(sys.argv[1], draft_model=sys.argv[1], verbose=False);"
        "print(llama('a', max_tokens=4, temperature=0)['usage']['completion_tokens'])"
    )
    environment = os.environ | {"CC": compiler, "DISTILL_CACHE": str(tmp_path), kernel.SWITCH: ""}
    done = subprocess.run(
        [sys.executable, "-c", script, path], env=environment, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr.count("Set $CC")) == ("4\n", 1)


@pytest.mark.skipif(not amx.in_use(), reason="this llama.cpp uses no AMX")
def test_llama_cpps_amx_code_still_runs_after_torchs(gguf_of):
    path = gguf_of(quant="Q8_0")
    context = Context(Model(path), 64, 2, own_kernel=False)
    before, square = context.feed([5, 6, 7]).copy(), torch.ones(512, 512, dtype=torch.bfloat16)
    assert (square @ square).max() == 512
    context.rewind(0)
    assert np.array_equal(context.feed([5, 6, 7]), before)
