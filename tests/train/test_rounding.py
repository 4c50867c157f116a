"""A rounded student lies on llama.cpp's own grids, and predicts as it did before."""

from math import inf

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from distill.compute.block import LazyTensors
from distill.data.prompts import built_in_prompts
from distill.export.convert import convert, tensor_types
from distill.export.student import write_student
from distill.export.tokenizer import tokenizer_of
from distill.formats.quant import Q4_0, QUANTS
from distill.formats.samples import ROW, Role
from distill.models.weights import Weights
from distill.train.rounding.blocks import round_blocks
from distill.train.rounding.grid import rounded
from distill.train.rounding.harm import harms
from distill.train.rounding.network import Network, divergence, on_grids
from distill.train.rounding.student import RoundingConfig, cheapest, round_student
from tests import tiny

CPU = torch.device("cpu")
FAMILIES = ["llama", "qwen2", "qwen3", "gemma3", "granite", "falcon-7b", "falcon-40b", "gpt2"]


def nearest(weights, bits=4):
    kind = QUANTS[f"Q{bits}_0"].type
    return torch.from_numpy(gguf.dequantize(gguf.quantize(weights.numpy(), kind), kind))


def network_of(folder):
    weights = Weights(folder)
    return Network(weights.shape, dict(LazyTensors(weights, weights.shape.tensors(), CPU)))


@given(st.integers(1, 40), st.integers(1, 4), st.sampled_from([4, 5]), st.integers(0, 999))
def test_the_quantiser_finds_the_same_grid(rows, blocks, bits, seed):
    """Some rows and some inputs are all zero, and some weights are far larger than the rest."""
    torch.manual_seed(seed)
    width = 32 * blocks
    weights = torch.randn(rows, width) ** 3 * (torch.rand(rows, 1) > 0.2)
    inputs = torch.randn(seed % 200, width) * (torch.rand(width) > 0.2)
    found = rounded(weights, inputs.T @ inputs, bits).weights()
    assert torch.equal(nearest(found, bits), found)


def test_errors_cancel_where_inputs_move_together():
    torch.manual_seed(0)
    weights, mixing = torch.randn(64, 128), torch.randn(128, 128) * 0.95 ** torch.arange(128)
    fitted, unseen = torch.randn(2, 2000, 128) @ mixing.T
    ours = rounded(weights, fitted.T @ fitted, 4).weights()
    errors = [(unseen @ (own - weights).T).square().mean() for own in (ours, nearest(weights))]
    assert errors[0] < 0.4 * errors[1]


@pytest.mark.parametrize("kind", FAMILIES)
def test_llama_cpp_runs_the_very_weights_that_were_fitted(folder_of, gguf_of, tmp_path, kind):
    student, samples = Weights(folder_of(kind)), tiny.samples(8, 64)
    config = RoundingConfig(500, inf, 0, CPU, 0)
    network, types, _ = round_student(student, samples, samples, config)
    types[last := "0.v.weight"] = QUANTS["Q5_0"]  # Some families store it with the queries.
    arrays = {name: tensor.numpy() for name, tensor in network.tensors.items()}
    vocabulary = tokenizer_of(student.path), student.path
    write_student(tmp_path / "s", student.family, student.shape, arrays.__getitem__, *vocabulary)
    convert(tmp_path / "s", path := tmp_path / "s.gguf", Q4_0, types=types)
    assert tensor_types(path).keys() >= {"Q4_0", "Q5_0", "Q8_0"} and last in types
    for name in types:
        assert np.allclose(Weights(path).read(name), arrays[name], rtol=2e-3, atol=1e-6)
    # llama.cpp rounds the activations too, which moves any quantised file's logits.
    files = {path: tmp_path / "s", gguf_of(kind, quant="Q8_0"): folder_of(kind)}
    ours, usual = (
        tiny.error(tiny.llamacpp_logits(file), tiny.transformers_logits(folder))
        for file, folder in files.items()
    )
    assert ours < 1.3 * usual


@pytest.mark.parametrize("kind", FAMILIES)
def test_evening_out_the_channels_changes_no_prediction(folder_of, kind):
    network, samples = network_of(folder_of(kind)), tiny.samples(4, 64)
    before = network.tensors["0.q.weight"].clone(), network.hidden(samples)
    list(round_blocks(network, samples, {4: {}}))
    assert not torch.allclose(network.tensors["0.q.weight"], before[0], rtol=0.01)
    assert tiny.error(network.hidden(samples).numpy(), before[1].numpy()) < 0.02


def test_bfloat16_hardware_adds_nothing_to_the_measured_kl(folder_of, monkeypatch):
    monkeypatch.setattr("distill.compute.linear.compute_dtype", lambda _: torch.bfloat16)
    original, evened = network_of(folder_of("gemma3")), network_of(folder_of("gemma3"))
    list(round_blocks(evened, samples := tiny.samples(4, 64), {4: {}}))
    assert divergence(original, evened, samples) == pytest.approx(0, abs=1e-5)


def test_a_matrixs_harm_is_the_kl_of_rounding_it_alone(folder_of):
    network, samples, grids = network_of(folder_of()), tiny.samples(40, 48), {4: {}}
    list(round_blocks(network, samples, grids))
    found = harms(network, grids[4], samples, seed=0)
    names = ["0.v.weight", "0.gate.weight", "1.k.weight", "1.down.weight"]
    alone = [on_grids(network, {name: grids[4][name]}) for name in names]
    whole, *others = (own.hidden(samples) @ own.head.T for own in (network, *alone))
    for name, logits in zip(names, others, strict=True):
        kl = whole.softmax(1) * (whole.log_softmax(1) - logits.log_softmax(1))
        assert found[name] == pytest.approx(float(kl.sum(1).mean()), rel=0.35)


@pytest.mark.parametrize("harm, bits", [(0.1, 4), (0.2, 5), (1.5, 5), (7, 8)])
def test_a_matrix_gets_the_bits_that_pay_for_their_bytes(harm, bits):
    assert cheapest(harm, 1000, price=1e-3) == bits


def test_a_real_model_keeps_its_predictions_better_than_rounded_to_nearest(pretrained):
    student = Weights(pretrained("smollm2-135m"))
    tokenizer, samples = tokenizer_of(student.path), []
    for prompt in built_in_prompts():
        tokens = tokenizer.tokenize(prompt.messages[0]["content"])
        samples.append(rows := np.zeros(len(tokens), ROW))
        rows["token"], rows["role"] = tokens, Role.ANSWER
    network, grids = network_of(student.path), {4: {}}
    original = network_of(student.path)
    list(round_blocks(network, samples[6:], grids, first=24))
    plain = {name: nearest(original.tensors[name]) for name in grids[4]}
    others = [on_grids(network, grids[4]), Network(student.shape, original.tensors | plain)]
    ours, simple = (divergence(original, other, samples[:6]) for other in others)
    assert ours < 0.7 * simple
