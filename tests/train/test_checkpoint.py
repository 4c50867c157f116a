import json

import pytest
import torch
from safetensors.torch import save_file

from distill import DistillError
from distill.train import checkpoint

FORMAT_1 = {"format": 1, "step": 7, "tokens": 900, "flops": 1.0, "stepping_seconds": 2.0}
FORMAT_1 |= {"done": 0.4, "curve": [{"tokens": 0, "agreement": 0.1, "kl": 3.0}]}


def test_format_1_opens_as_one_batch_a_step(tmp_path):
    tensors = {"weights:w": torch.arange(6.0).view(3, 2), "adam:step/w": torch.tensor(7.0)}
    save_file(tensors, path := tmp_path / "c.safetensors", {"draftsmith": json.dumps(FORMAT_1)})
    position, groups = checkpoint.load(path, {"w"})
    assert (position.accumulate, position.step, position.curve) == (1, 7, FORMAT_1["curve"])
    assert groups("weights")["w"].equal(tensors["weights:w"]) and groups("adam")["step/w"] == 7


def test_a_missing_part_is_reported(tmp_path):
    record = json.dumps(FORMAT_1 | {"format": 2, "parts": 2})
    save_file(
        {"weights:w": torch.ones(2)}, path := tmp_path / "c.safetensors", {"draftsmith": record}
    )
    with pytest.raises(DistillError, match="damaged"):
        checkpoint.load(path, set())


def test_an_earlier_releases_parts_are_joined(tmp_path):
    record = json.dumps(FORMAT_1 | {"format": 2, "parts": 2})
    path = tmp_path / "c.safetensors"
    save_file({"weights:w": torch.zeros(2)}, path, {"draftsmith": record})
    save_file({"weights:w": torch.ones(1)}, tmp_path / "c-7-1.safetensors")
    assert checkpoint.load(path, set())[1]("weights")["w"].tolist() == [0, 0, 1]
