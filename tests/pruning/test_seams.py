import numpy as np
import pytest
import torch
import transformers

import distill
from distill.models.weights import Weights
from distill.pruning.repair import seams
from distill.train.batches import Batch
from tests import tiny

CPU = torch.device("cpu")


def learner_without_layer_4(teacher, out):
    report = distill.prune_model(teacher, out, drop="4", repair=False, compare=False)
    return seams.SeamLearner(out, CPU, Weights(teacher), report["spans"])


@pytest.mark.parametrize("name", ["llama", "granite", "gpt2", "falcon-7b"])
def test_the_stream_is_turned_toward_the_teachers_in_transformers(folder_of, tmp_path, name):
    teacher = folder_of(name, num_hidden_layers=11)
    learner = learner_without_layer_4(teacher, tmp_path / "cut")
    samples = tiny.samples(2, 30)
    with torch.no_grad():
        next(learner.guesses(Batch(samples), None))
        model = transformers.AutoModel.from_pretrained(teacher, dtype=torch.float32)
        tokens = torch.tensor([sample["token"].tolist() for sample in samples])
        wanted = model(tokens, output_hidden_states=True).hidden_states[10].flatten(0, 1)
    assert tiny.error(learner._teachers_stream([30, 30]).numpy(), wanted.numpy()) < 0.1


def test_the_stream_alone_trains_the_layers_near_the_seam(folder_of, tmp_path):
    learner = learner_without_layer_4(folder_of(num_hidden_layers=11), tmp_path / "cut")
    learner.learn(tiny.samples(2, 32), np.random.default_rng(0), share=0)
    moved = {name for name, weight in learner.trained.items() if weight.grad.any()}
    assert {int(name.split(".")[2]) for name in moved} == set(range(1, 8))
