"""A fault of the machine ends in exit 2 and its cause."""

import os
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

import distill
from distill.models.locating import short_name


def test_a_full_disk(folder_of, tmp_path, command, monkeypatch):
    def write(*_):
        with Path("/dev/full").open("wb") as full:
            np.zeros(1 << 20).tofile(full)

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", write)
    code, _, said = command("export", folder_of(), "--out", tmp_path / "m.gguf")
    assert code == 2 and "the disk is full" in said and "requested" not in said


def test_a_cache_that_cannot_be_written(folder_of, command, monkeypatch):
    monkeypatch.setenv("DISTILL_CACHE", "/sys/draftsmith")  # Not even root can write there.
    code, _, said = command("chat", "--target", folder_of(), "Hello")
    assert code == 2 and "/sys/draftsmith" in said and "$DISTILL_CACHE" in said


@pytest.mark.parametrize("allocate", [np.ones, torch.ones, bytearray])
def test_a_failed_allocation(command, monkeypatch, allocate):
    monkeypatch.setattr(distill, "check_draft", lambda *_: allocate(1 << 58))
    code, _, said = command("check", "--target", "a", "--draft", "b")
    assert code == 2 and "not enough memory" in said


def test_a_name_that_is_not_utf8(folder_of, gguf_of, tmp_path, command):
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    model = shutil.copytree(folder_of(), folder / "model")
    assert command("export", model, "--out", tmp_path / "m.gguf")[0] == 0
    target = shutil.copy(gguf_of(), folder / f"{folder.name}.gguf")
    assert command("chat", "--target", target, "--max-tokens", 2, "Hello")[0] == 0
    assert short_name(target) == "caf\ufffd.gguf"  # The server sends this name.
    flags = "--size", "50%", "--tokens", "1k", "--out", folder / "run"
    code, _, said = command("run", "--teacher", gguf_of(), *flags)
    assert code == 2 and "not valid UTF-8" in said, said
