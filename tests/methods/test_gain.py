import pytest
import torch

from distill.formats.samples import Role
from distill.methods.prune.gain import tune_gain
from distill.train.model import ModelLearner
from tests import tiny

CHANNELS = slice(8, 24)


@pytest.mark.parametrize("gain", [1, 2, 4])
def test_a_student_that_is_its_teacher_but_quieter_gets_its_gain_back(folder_of, monkeypatch, gain):
    monkeypatch.setattr("distill.train.learner.compute_dtype", lambda device: torch.float32)
    text = tiny.samples(3)
    for sample in text:
        sample["role"][:5] = Role.GIVEN
        sample["top"][:, 0] = tiny.transformers_logits(
            folder_of(), sample["token"].tolist()
        ).argmax(-1)
    student = ModelLearner(folder_of(), torch.device("cpu"))
    teachers = student.final_gain.detach().clone()
    with torch.no_grad():
        student.final_gain[CHANNELS] /= gain
    assert tune_gain(student, CHANNELS, text) == (gain, 1)
    assert torch.equal(student.final_gain, teachers)
