"""Bad input: exit 2, one message, and nothing written."""

import json
import shutil
from types import SimpleNamespace

import pytest

from distill.util import machine


@pytest.fixture
def refused(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def check(message, *arguments, plan=False):
        before = set(tmp_path.rglob("*"))
        code, out, err = command(*arguments)
        assert "Plan: " in out if plan else out == ""
        assert code == 2 and err.count("error:") == 1 and message in err
        assert set(tmp_path.rglob("*")) == before

    return check


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("not below the teacher's", "--size 100%"),
        ("not below the teacher's", "--size 7b"),
        ("The nearest is --size", "--size 1k"),
        ("is not a size", "--size big"),
        ("is not a duration", "--budget soon"),
        ("Give only one", "--budget 1m --tokens 2k"),
        ("Add --student", "--method align"),
        ("Drop --student and --size", "--method eagle3 --size 10%"),
        ("Drop --size", "--method align --student gpt2 --size 50%"),
        ("--method magic is unknown", "--method magic"),
        ("--quant Q9 is unknown", "--quant Q9"),
        ("--until never is unknown", "--until never"),
        ("no file at", "--data nothing.jsonl"),
        ("no model at", "--against nothing.gguf"),
        ("--threads is 0", "--threads 0"),
        ("no prompt fits", "--context 32"),
    ],
)
def test_bad_options(refused, folder_of, message, options):
    refused(message, "run", "--teacher", folder_of(), *options.split())


def test_bad_models(refused, folder_of, gguf_of, tmp_path):
    refused("no model at", "run", "--teacher", "./missing")
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    refused("Git LFS pointer", "run", "--teacher", "pointer")
    (tmp_path / "cut.gguf").write_bytes(gguf_of().read_bytes()[:-1000])
    refused("cut short", "eval", "--target", "cut.gguf", "--draft", "lookup")
    folder = shutil.copytree(folder_of(), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    for change, message in (
        ({"model_type": "mamba"}, "'mamba', is not supported"),
        ({"quantization_config": {"bits": 4}}, "GPTQ"),
        ({"num_hidden_layers": 5}, "no float tensor"),
        ({"num_attention_heads": None}, "missing or invalid setting"),
    ):
        (folder / "config.json").write_text(json.dumps(config | change))
        refused(message, "run", "--teacher", folder)
    (folder / "config.json").write_text(json.dumps(config))
    next(folder.glob("*.safetensors")).unlink()
    refused("missing or cut short", "run", "--teacher", folder)


def test_mismatched_vocabulary(refused, gguf_of):
    target, draft = gguf_of(), gguf_of(vocab_size=768)
    refused("--match", "eval", "--target", target, "--draft", draft)
    refused("--match", "run", "--teacher", target, "--against", draft)
    refused("another vocabulary", "run", "--teacher", target, "--target", draft)


def test_a_machine_that_is_too_small(refused, folder_of, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(machine, "free_memory", lambda: 1000)
        refused("of memory", "run", "--teacher", folder_of(), plan=True)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    refused("of disk", "run", "--teacher", folder_of(), plan=True)
    refused("of disk", "export", folder_of(), "--out", "out.gguf")


def test_a_missing_gpu(refused, gguf_of, monkeypatch):
    monkeypatch.setattr("distill.llamacpp.devices.placement.has_gpu", lambda: False)
    refused(
        "--extra-index-url", "eval", "--target", gguf_of(), "--draft", "lookup", "--gpu-layers", 9
    )


def test_someone_elses_folder(refused, folder_of, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    refused("not a run folder", "run", "--teacher", folder_of(), "--out", tmp_path)
    refused("not empty", "prune", "--teacher", folder_of(), "--layers", 2, "--out", tmp_path)
