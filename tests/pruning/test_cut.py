import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from distill.compute.block import load_block, load_outer
from distill.export.convert import convert, tensor_types
from distill.export.student import write_student
from distill.formats.quant import QUANTS
from distill.llamacpp import Model
from distill.models.weights import Weights
from distill.pruning.choosing.importance import Importance
from distill.pruning.choosing.selection import select
from distill.pruning.repair import copying
from distill.pruning.shapes import has_room_to_copy
from tests import tiny

CPU = torch.device("cpu")


def logits_of(weights, shape, read, gguf, folder):
    write_student(folder, weights.family, shape, read, Model(gguf), weights.path)
    return tiny.transformers_logits(folder)


@pytest.mark.parametrize("kind", tiny.CONFIGS)
def test_a_cut_of_idle_parts_loses_almost_nothing(folder_of, gguf_of, tmp_path, kind):
    """Layer 1 and every other neuron are silenced, and must be what goes."""
    whole = Weights(folder_of(kind))

    def silenced(name):
        tensor = whole.read(name)
        if name.startswith(("1.o.", "1.down.", *(f"1.down_{expert}." for expert in range(4)))):
            tensor[:] = 0
        elif re.search(r"down(_\d)?\.weight", name):
            tensor[:, ::2] = 0
        return tensor

    expected = logits_of(whole, whole.shape, silenced, gguf_of(kind), tmp_path / "teacher")
    teacher = Weights(tmp_path / "teacher")
    shape = replace(teacher.shape, layers=3, ffn=teacher.shape.ffn // 2)
    made = tiny.cut(teacher, shape, tmp_path, 32)
    assert np.argmin(made.result.layer_importance) == 1
    assert (
        tiny.error(
            logits_of(teacher, made.shape, made.read, gguf_of(kind), tmp_path / "s"), expected
        )
        < 0.2
    )


def test_a_layer_takes_the_best_units_from_its_whole_span(folder_of):
    teacher = Weights(folder_of()).shape
    heads, neurons = torch.zeros(4, 4), torch.zeros(4, 256)
    heads[0, 3] = heads[1, 0] = heads[2, 1] = heads[3, 2] = 1
    neurons[0, 7] = neurons[1, 9] = neurons[3, 1] = neurons[3, 2] = 1
    student = replace(teacher, layers=2, heads=2, ffn=2)
    first, second = select(Importance(torch.zeros(4), heads, neurons), teacher, student)
    assert (first.span, second.span) == (range(2), range(2, 4))
    assert {layer: kept.tolist() for layer, kept in first.heads.items()} == {0: [[3]], 1: [[0]]}
    assert {layer: kept.tolist() for layer, kept in second.neurons.items()} == {3: [1, 2]}


@pytest.mark.parametrize(("kind", "kv_heads", "theta"), [("llama", 2, 1e5), ("qwen2", 6, 1e4)])
@pytest.mark.parametrize("quant", ["Q8_0", "Q4_0"])
def test_the_copying_circuit_repeats_unseen_text_in_llamacpp(
    folder_of, gguf_of, tmp_path, kind, kv_heads, theta, quant
):
    weights = Weights(folder_of(kind, hidden_size=256))
    rope = {"rope_type": "default", "rope_theta": theta}
    shape = replace(weights.shape, hidden=384, heads=6, kv_heads=kv_heads, head_size=64, rope=rope)
    assert has_room_to_copy(shape)
    host = load_outer(weights, CPU) | {"0.up.weight": load_block(weights, 0, CPU)["up.weight"]}
    tensor, shape = copying.graft(host, 9.0, shape, anchor=1, divisors=[3.0] * 5, seed=0)
    write_student(
        tmp_path / "s",
        weights.family,
        shape,
        lambda n: tensor(n).numpy(),
        Model(gguf_of()),
        weights.path,
    )
    convert(tmp_path / "s", tmp_path / "s.gguf", QUANTS[quant], head=QUANTS[quant], f16_layers=2)
    assert tensor_types(tmp_path / "s.gguf").keys() == {quant, "F16"}
    text = np.random.default_rng(0).permutation(np.arange(5, 512))[:100].tolist()
    guesses = tiny.llamacpp_logits(tmp_path / "s.gguf", [0, 1, *text, *text]).argmax(1)
    assert np.mean(guesses[103:-1] == text[2:]) == 1
