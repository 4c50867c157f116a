"""Whole models on the kernel: the same logits whatever the batch, and what it costs otherwise."""

import json
import os
import shutil
import subprocess
import sys

import gguf
import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

import distill
from distill.data.prompts import built_in_prompts
from distill.decode.sampling import Sampler
from distill.engine.drafting import Speculating
from distill.eval.race import answer
from distill.export.cached import as_gguf
from distill.families.family import Capabilities
from distill.formats.gguf_file import GGUFFile
from distill.formats.gguf_writer import LazyTensor, write_gguf
from distill.formats.quant import QUANTS
from distill.kernel import building
from distill.llamacpp import Model, kernel, open_slot
from distill.llamacpp.bindings import amx
from distill.llamacpp.bindings.quantiser import quantise
from distill.llamacpp.kernel import trial
from distill.llamacpp.layers.skipping import without_layers
from distill.templates.template import Template
from tests import tiny
from tests.markov import (
    feed_tree,
    make_eager,
)
from tests.stock import StockLlama

pytestmark = pytest.mark.skipif(not kernel.suitable(), reason="the kernel is not used here")

MODELS = [
    {"kind": "llama", "quant": "Q4_K_M", "hidden_size": 256},
    {"kind": "gpt2", "quant": "Q8_0"},
    {"kind": "falcon-40b", "quant": "Q4_0"},
    {"kind": "qwen3", "quant": "F16", "head_dim": 256},
    {"kind": "qwen2", "quant": "Q5_K_M", "hidden_size": 96, "num_attention_heads": 2},
    {"kind": "experts"},
]
TEXT = np.random.default_rng(1).integers(5, tiny.VOCAB, 300).tolist()


@pytest.fixture(scope="session")
def experts(gguf_of, tmp_path_factory):
    """A tiny llama whose FFNs are each five random experts, at Q4_K_M."""
    dense, rng = GGUFFile(gguf_of(hidden_size=256)), np.random.default_rng(0)
    arrays = {}
    for name, tensor in dense.tensors.items():
        if name.endswith(("ffn_up.weight", "ffn_gate.weight", "ffn_down.weight")):
            arrays[name.replace(".weight", "_exps.weight")] = rng.normal(0, 0.08, (5, *tensor.dims))
            arrays[name.split("ffn")[0] + "ffn_gate_inp.weight"] = rng.normal(0, 0.08, (5, 256))
        else:
            arrays[name] = tensor.floats()
    tensors = {
        name: LazyTensor(x.shape, gguf.GGMLQuantizationType.F32, lambda x=x: x.astype("f4"))
        for name, x in arrays.items()
    }
    counts = {"llama.expert_count": 5, "llama.expert_used_count": 2}
    counts = {key: gguf.GGUFValue(n, gguf.GGUFValueType.UINT32) for key, n in counts.items()}
    folder = tmp_path_factory.mktemp("experts")
    write_gguf(folder / "F32.gguf", "llama", dense.metadata | counts, tensors)
    quantise(folder / "F32.gguf", folder / "Q4_K_M.gguf", QUANTS["Q4_K_M"])
    return folder / "Q4_K_M.gguf"


@pytest.fixture(scope="session")
def path_of(gguf_of, experts):
    return lambda model: experts if model["kind"] == "experts" else gguf_of(**model)


@pytest.fixture(scope="session")
def real(pretrained, tmp_path_factory):
    path = tmp_path_factory.mktemp("real") / "Q4_K_M.gguf"
    distill.export_gguf(pretrained("smollm2-135m"), path, quant="Q4_K_M")
    return path


def logits_of(kind, path, batches, **options):
    llama = kind(str(path), logits_all=True, verbose=False, **options)
    for batch in batches:
        llama.eval(batch)
    return llama.scores[: llama.n_tokens].copy()


def float32_logits(path, batches, folder):
    quantise(path, folder / "F32.gguf", QUANTS["F32"])
    return logits_of(StockLlama, folder / "F32.gguf", batches, type_k=0, type_v=0)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model["kind"])
@pytest.mark.parametrize("flash_attn", [False, True])
def test_llama_is_as_exact_as_the_stock_class_with_the_same_bits_in_any_batch(
    kind, path_of, model, flash_attn, tmp_path
):
    path = path_of(model)
    whole = logits_of(distill.Llama, path, [TEXT], flash_attn=flash_attn)
    stock = logits_of(StockLlama, path, [TEXT], flash_attn=flash_attn)
    exact = float32_logits(path, [TEXT], tmp_path)
    assert tiny.error(whole, exact) < 1.15 * tiny.error(stock, exact)
    batches = np.split(TEXT, np.cumsum([1, 1, 2, 3, 4, 5, 8, 17, 33, 65, 1]))
    assert np.array_equal(logits_of(distill.Llama, path, batches, n_threads=3), whole)


@settings(max_examples=25)
@given(st.sampled_from(MODELS), st.lists(st.integers(1, 7), min_size=2, max_size=6), st.randoms())
def test_trees_give_the_logits_of_plain_steps_bit_for_bit(kind, path_of, model, depths, rng):
    model, start = Model(path_of(model)), 0
    plain, drafted = open_slot(model, 256, 1), open_slot(model, 256, 2)
    for depth in depths:
        tokens, parents, path = [TEXT[start]], [-1], [0]
        for token in TEXT[start + 1 : start + depth]:
            pair = rng.sample([token, 3], 2)  # the wrong guess leaves a hole for later tokens
            parents += [path[-1]] * 2
            path.append(len(tokens) + pair.index(token))
            tokens += pair
        logits = feed_tree(drafted, tokens, parents)
        for row in path:
            assert np.array_equal(logits[row], plain.feed([tokens[row]])[0])
            if row:
                drafted.follow(row)
        start += depth


def test_a_real_models_greedy_answer_is_the_same_with_a_draft(kind, real, pretrained):
    target = open_slot(Model(real), 1024, 2)
    drafting = Speculating.of(Model(as_gguf(pretrained("smollm2-135m"))), [target], 2)
    make_eager(drafting)
    prompt = Template(target.model).encode(built_in_prompts()[0].messages)
    plain, drafted = (answer(target, prompt, 48, Sampler(0, 0), drafting, n) for n in (0, None))
    assert plain.tokens == drafted.tokens
    assert drafted.counts.drafted > drafted.counts.drafted_at.total()


def test_a_real_model_is_nearer_to_float32_than_on_llama_cpps_code(kind, real, tmp_path):
    text = [Model(real).tokenize(tiny.TEXT)[:400]]
    exact = log_softmax(float32_logits(real, text, tmp_path), -1)
    ours, theirs = (
        (np.exp(exact) * (exact - log_softmax(logits_of(llama, real, text), -1))).sum()
        for llama in (distill.Llama, StockLlama)
    )
    assert ours < theirs


@pytest.mark.parametrize("options", [{}, {"use_mmap": False}, {"use_mlock": True}], ids=str)
def test_the_weights_are_in_memory_once_and_leave_with_the_model(real, tmp_path, options):
    def resident():
        """Of the file, and in all."""
        maps = psutil.Process().memory_maps()
        return np.array([sum(m.rss for m in maps if m.path == str(path)), sum(m.rss for m in maps)])

    size, path = real.stat().st_size, shutil.copy(real, tmp_path)
    llama = distill.Llama(path, n_ctx=64, verbose=False, **options)
    llama.eval([5, 6])
    loaded = resident()
    llama.close()
    copies = 1 + ("use_mmap" in options)  # Only a file's pages can be given back.
    assert loaded[0] < 0.25 * size and 0.8 < (loaded - resident())[1] / size < copies + 0.6


def test_a_self_draft_shares_the_targets_packed_weights(gguf_of, tmp_path):
    target = Model(gguf_of(quant="Q4_0"))
    open_slot(target, 64, 2).feed(TEXT[:5])
    shared = without_layers(target.file, [1], 0, tmp_path / "unused.gguf")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("distill.llamacpp.layers.skipping.capabilities_of", lambda _: Capabilities())
        copied = without_layers(target.file, [1], 0, tmp_path / "copy.gguf")
    assert shared.store is target.store is not copied.store
    assert np.array_equal(*(open_slot(m, 64, 2).feed(TEXT[:5]) for m in (shared, copied)))


def test_a_file_that_was_written_over_is_packed_again(gguf_of, tmp_path):
    first, second = (gguf_of(quant="Q8_0", seed=seed) for seed in (0, 1))
    path = tmp_path / "model.gguf"
    shutil.copy(first, path)
    (earlier := open_slot(Model(path), 64, 1)).feed(TEXT[:5])
    shutil.copy(second, path)
    assert np.array_equal(tiny.llamacpp_logits(path), tiny.llamacpp_logits(second))
    assert earlier.model.store


def test_a_model_larger_than_memory_runs_from_its_file(gguf_of, tmp_path, monkeypatch, capsys):
    path = tmp_path / "large.gguf"
    shutil.copy(gguf_of(quant="Q8_0"), path)
    monkeypatch.setattr(kernel, "free_memory", lambda: 1000)
    stock = open_slot(Model(path, own_kernel=False), 512, 1).feed(tiny.TOKENS, len(tiny.TOKENS))
    assert np.array_equal(tiny.llamacpp_logits(path), stock)
    assert "free memory" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    "setting, cause",
    [
        ("os.environ['DISTILL_CACHE'] = sys.argv[1]", "a folder that you can write to"),
        ("os.environ['DISTILL_KERNEL'] = 'mmx'", "no kind 'mmx'"),
        ("building.host_features = frozenset", "x86 CPU with AVX2"),
        ("layout.OPERATIONS['CUSTOM'] -= 1", "another number for CUSTOM"),
        (
            "kinds = {name: field[0] for name, field in layout.TENSOR.fields.items()};"
            "layout.TENSOR = layout.struct('new', **kinds)",
            "another layout",
        ),
    ],
)
def test_without_the_kernel_it_says_why_once_and_goes_on(gguf_of, tmp_path, setting, cause):
    script = (
        f"import os, sys, distill; from distill.kernel import building, layout; {setting};"
        "llama = distill.Llama(sys.argv[1], draft_model=sys.argv[1], verbose=False);"
        "print(llama('a', max_tokens=4, temperature=0)['usage']['completion_tokens'])"
    )
    environment = os.environ | {"DISTILL_CACHE": str(tmp_path), kernel.SWITCH: ""}
    command = [sys.executable, "-c", script, gguf_of(quant="Q8_0")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    said = " ".join(done.stderr.split())
    assert (done.stdout, said.count("will run slower"), cause in said) == ("4\n", 1, True)


def test_only_what_a_model_needs_is_compiled_and_a_later_start_needs_no_numba(gguf_of, tmp_path):
    script = "import sys, distill; distill.Llama(sys.argv[1], verbose=False).eval([5, 6]);"
    command = [
        sys.executable,
        "-c",
        f"{script} print('numba' in sys.modules)",
        gguf_of(quant="Q8_0"),
    ]
    environment = os.environ | {"DISTILL_CACHE": str(tmp_path), "PATH": ""}
    first, second = (
        subprocess.run(command, env=environment, capture_output=True, text=True) for _ in "12"
    )
    assert (first.stderr.count("Compiling"), second.stderr, second.stdout) == (1, "", "False\n")
    assert [path.stem.split("-")[-1] for path in tmp_path.rglob("*-typed-*.o")] == ["Q8_0"]


def test_an_untimed_cpu_races_once_and_keeps_the_faster(monkeypatch, gguf_of, tmp_path, capsys):
    monkeypatch.delenv(kernel.SWITCH, raising=False)
    monkeypatch.setattr(trial, "is_timed", lambda kind: False)
    monkeypatch.setattr(trial, "digest", lambda *_: "rigged")  # Other workers read the real one.
    trial.speedup.cache_clear()
    measured = trial.speedup(kernel.suitable()[0])
    kept = building.folder() / "trial-rigged.json"
    assert json.loads(kept.read_text()) == {"speedup": measured}
    assert measured > 0 and "Timing" in capsys.readouterr().err
    for speedup in (0.8, 1.2):
        kept.write_text(json.dumps({"speedup": speedup}))
        trial.speedup.cache_clear()
        assert bool(Model(gguf_of(quant="Q8_0")).store) == (speedup > 1)
        assert "slower" not in (said := capsys.readouterr().err) and "Timing" not in said
    trial.speedup.cache_clear()


@pytest.mark.skipif(not amx.in_use(), reason="this llama.cpp uses no AMX")
def test_llama_cpps_amx_code_still_runs_after_torchs(gguf_of):
    context = open_slot(Model(gguf_of(quant="Q8_0"), own_kernel=False), 64, 2)
    before, square = context.feed([5, 6, 7]).copy(), torch.ones(512, 512, dtype=torch.bfloat16)
    assert (square @ square).max() == 512
    context.rewind(0)
    assert np.array_equal(context.feed([5, 6, 7]), before)
