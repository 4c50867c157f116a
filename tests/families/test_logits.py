"""Every family against transformers, whole and pruned, through every way that we read or run it."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import distill
from distill.compute.linear import exact_linear
from distill.export.student import write_student
from distill.generate.networks import OwnNetwork
from distill.generate.pages import Pages
from distill.llamacpp import Model
from distill.models.weights import Weights
from tests import tiny

CPU = torch.device("cpu")


@pytest.fixture(
    scope="module", params=[(k, p) for k in tiny.CONFIGS for p in ("whole", "pruned")], ids="-".join
)
def model(request, folder_of, gguf_of, tmp_path_factory):
    """A transformers folder, our GGUF of it, and transformers' logits."""
    kind, state = request.param
    folder, gguf = folder_of(kind), gguf_of(kind)
    if state == "pruned":
        teacher, scratch = Weights(folder), tmp_path_factory.mktemp("pruned")
        kv_heads = max(teacher.shape.kv_heads // 2, 1)
        shape = replace(teacher.shape, layers=2, hidden=64, heads=2, kv_heads=kv_heads, ffn=96)
        made = tiny.cut(teacher, shape, scratch, draft=True)
        write_student(
            scratch / "student", teacher.family, made.shape, made.read, Model(gguf), folder
        )
        folder, gguf = scratch / "student", scratch / "student.gguf"
        distill.export_gguf(folder, gguf, quant="F32")
    return folder, gguf, tiny.transformers_logits(folder)


def test_llamacpp_matches_transformers(model):
    _, gguf, expected = model
    assert tiny.error(tiny.llamacpp_logits(gguf), expected) < 0.01


def test_gguf_read_back_as_a_teacher_matches_transformers(model, tmp_path, monkeypatch):
    monkeypatch.setattr("distill.generate.pages.compute_dtype", lambda device: torch.float32)
    folder, gguf, expected = model
    weights = Weights(gguf)
    same_epsilon = replace(weights.shape, norm_eps=Weights(folder).shape.norm_eps)
    assert same_epsilon == Weights(folder).shape
    write_student(tmp_path / "back", weights.family, weights.shape, weights.read, Model(gguf), gguf)
    assert tiny.error(tiny.transformers_logits(tmp_path / "back"), expected) < 1e-4

    network, pages, owned = (
        OwnNetwork(weights, CPU, exact_linear),
        Pages(weights.shape, 2, CPU),
        [1],
    )
    tokens = torch.tensor(tiny.TOKENS)
    network(tokens[:20], *pages.reading([owned], [20]), (), False)
    attention = pages.stepping([owned])
    steps = torch.arange(20, len(tokens))[:, None]
    logits = np.concatenate([network(tokens[at], at, attention(at), (), True)[0] for at in steps])
    assert tiny.error(logits, expected[20:]) < 0.01


@pytest.mark.parametrize("quant", ["Q8_0", "Q4_K_M"])
def test_quantised_teacher_reads_as_llamacpp_runs_it(gguf_of, quant, tmp_path):
    gguf = gguf_of("llama", quant=quant, hidden_size=256)
    weights = Weights(gguf)
    write_student(tmp_path / "back", weights.family, weights.shape, weights.read, Model(gguf), gguf)
    assert tiny.error(tiny.llamacpp_logits(gguf), tiny.transformers_logits(tmp_path / "back")) < 0.1


def test_bfloat16_shards(folder_of, gguf_of):
    folder = folder_of("qwen2", dtype=torch.bfloat16)
    assert len(list(folder.glob("*.safetensors"))) > 1
    logits = tiny.llamacpp_logits(gguf_of("qwen2", dtype=torch.bfloat16))
    assert tiny.error(logits, tiny.transformers_logits(folder)) < 0.01
