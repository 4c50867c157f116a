"""What comes of the user's prompts is theirs alone, and all else follows the umask."""

import os
import stat
from pathlib import Path

import pytest

import distill
from distill.export.cached import as_gguf
from distill.pipeline import pipeline
from distill.train.trainer import Trainer
from tests import tiny


@pytest.fixture(autouse=True)
def group_umask():
    before = os.umask(0o002)
    yield
    os.umask(before)


def private(folder):
    """Lists what is private. Anything else must have the umask's mode."""
    paths = [Path(folder), *Path(folder).rglob("[!.]*")]
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in paths}
    assert all(m in ((0o700, 0o775) if p.is_dir() else (0o600, 0o664)) for p, m in modes.items())
    return {str(path.relative_to(folder)) for path, mode in modes.items() if not mode & 0o77}


def test_only_the_report_of_a_run_without_data_is_private(small_run):
    distill.run(**small_run, until="train")
    assert Path("run/checkpoint.safetensors").exists() and not private("run")
    distill.run(**small_run)
    assert private("run") == {"report.json", "report.html", "README.md"}


@pytest.mark.parametrize("data", ["rows.jsonl", "recording"])
def test_a_run_on_the_users_text_is_closed_before_it_holds_any(small_run, monkeypatch, data):
    generate, seen = pipeline.generate, []
    monkeypatch.setattr(
        pipeline, "generate", lambda *a: seen.append(private("run")) or generate(*a)
    )
    options = small_run | {"teacher": "teacher", "data": [data], "out": "run"}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "_step", lambda *_: 1 / 0)
        distill.run(**options)
    assert "." in seen[0] and {"cache/00000.npy", "untrained/model.safetensors"} < private("run")
    distill.run(**options)
    everything = {str(path.relative_to("run")) for path in Path("run").rglob("[!.]*")}
    assert everything - private("run") == {"target.gguf"}


def test_a_page_is_private_if_it_was_measured_on_the_users_prompts(small_run):
    short = {"limit": 2, "max_tokens": 4, "threads": 1}
    distill.evaluate("teacher.gguf", ["lookup"], report="pages/ours.html", **short)
    distill.evaluate(
        "teacher.gguf", ["lookup"], report="pages/my.html", prompts="prompts.txt", **short
    )
    assert private("pages") == {"my.html"}


def test_a_model_that_is_cut_with_the_users_text_is_private(folder_of, tmp_path):
    (text := tmp_path / "corpus.txt").write_text(tiny.TEXT[:9000])
    distill.prune_model(
        folder_of(), tmp_path / "own", layers=3, text=text, tokens="1k", compare=False
    )
    distill.prune_model(folder_of(), tmp_path / "plain", layers=3, tokens="1k", compare=False)
    assert {".", "config.json"} < private(tmp_path / "own") and not private(tmp_path / "plain")


def test_the_conversion_of_a_model_is_closed_to_others(folder_of):
    assert not as_gguf(folder_of()).parent.stat().st_mode & 0o77
