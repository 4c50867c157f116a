import numpy as np
import pytest
import torch
import transformers

import distill
from distill.models.weights import Weights
from distill.pruning.repair import seams
from distill.train.batches import Batch
from distill.train.loss import kl_loss
from tests import tiny

CPU = torch.device("cpu")


def learner_without_layer_4(teacher, out):
    report = distill.prune_model(teacher, out, drop="4", repair=False)
    return seams.SeamLearner(out, CPU, Weights(teacher), report["spans"])


@pytest.mark.parametrize("name", ["llama", "granite", "gpt2", "falcon-7b"])
def test_the_stream_is_turned_toward_the_teachers_in_transformers(folder_of, tmp_path, name):
    teacher = folder_of(name, num_hidden_layers=11)
    learner = learner_without_layer_4(teacher, tmp_path / "cut")
    batch = Batch.of(tiny.samples(2, 32), CPU)
    with torch.no_grad():
        learner.hidden(batch)
        model = transformers.AutoModel.from_pretrained(teacher, dtype=torch.float32)
        wanted = model(batch.tokens, output_hidden_states=True).hidden_states[10]
    assert tiny.error(learner._teachers_stream().numpy(), wanted.numpy()) < 0.1


def test_the_stream_alone_trains_the_layers_near_the_seam(folder_of, tmp_path):
    learner = learner_without_layer_4(folder_of(num_hidden_layers=11), tmp_path / "cut")
    learner.learn(tiny.samples(2, 32), lambda *rows: 0 * kl_loss(*rows), np.random.default_rng(0))
    moved = {name for name, weight in learner.trained.items() if weight.grad.any()}
    assert {int(name.split(".")[2]) for name in moved} == set(range(1, 8))
