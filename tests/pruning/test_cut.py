import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from distill.export.student import write_student
from distill.llamacpp import Model
from distill.models.weights import Weights
from distill.pruning.choosing.importance import Importance
from distill.pruning.choosing.selection import select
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
