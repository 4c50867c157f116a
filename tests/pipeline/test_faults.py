"""After any fault, the same command goes on to the weights of an unbroken run."""

import json
import resource
import shutil
import signal
import subprocess
import sys

import pytest

import distill
from distill.generate import shards
from distill.util.timed_choices import remembered
from tests.runs import interrupt_training

# Dies at the n-th time that a file is about to take its place, which is the worst moment.
KILLED = """
import os, pathlib, signal, sys
from distill import cli
from distill.generate import shards
shards._SHARD_BYTES = 200_000
name, left, replace = sys.argv.pop(1), [int(sys.argv.pop(1))], pathlib.Path.replace
def dying(path, target):
    left[0] -= pathlib.Path(target).name == name
    return replace(path, target) if left[0] else os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path.replace = dying
cli.main()
"""


@pytest.fixture(scope="module")
def arguments(gguf_of, tmp_path_factory):
    (prompts := tmp_path_factory.mktemp("prompts") / "p.txt").write_text("One.\nTwo.\n")
    options = ["--size", "50%", "--tokens", "4k", "--quant", "Q8_0", "--prompts", prompts]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "_SHARD_BYTES", 200_000)  # for several shards
        yield ["run", "--teacher", gguf_of(), *options, "--out"]


@pytest.fixture(scope="module")
def unbroken(arguments, tmp_path_factory):
    out, (_, _, teacher, *_, prompts, _) = tmp_path_factory.mktemp("whole"), arguments
    distill.run(teacher, size="50%", tokens="4k", quant="Q8_0", prompts=prompts, out=out)
    return out


def assert_same(run, unbroken):
    for name in ("student/model.safetensors", "draft.gguf"):
        assert (run / name).read_bytes() == (unbroken / name).read_bytes(), name
    assert not list(run.rglob("*.partial"))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_kill_9_in_every_stage(arguments, unbroken, tmp_path, command):
    moments = {"index.json": 2, "untrained": 1, "checkpoint.safetensors": 3, "draft.gguf": 1}
    for done, (name, count) in enumerate((moments | {"report.json": 1}).items()):
        words = [sys.executable, "-c", KILLED, name, count, *arguments, tmp_path]
        assert subprocess.run(list(map(str, words))).returncode == -signal.SIGKILL
        assert len(json.loads((tmp_path / "run.json").read_text())["stages"]) == done
    assert command(*arguments, tmp_path)[0] == 0
    assert_same(tmp_path, unbroken)


def test_a_full_disk_in_every_stage(arguments, unbroken, tmp_path, command):
    """A limit on a file's size fails writes just as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    planned = json.loads((unbroken / "run.json").read_text()) | {"stages": {}, "seconds": 0}
    (tmp_path / "run.json").write_text(json.dumps(planned))
    for stage in ("generate", "prune", "train", "export"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            code, _, said = command(*arguments, tmp_path, "--until", stage)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert code == 2 and "free disk" in said
        assert command(*arguments, tmp_path, "--until", stage)[0] == 0
    assert_same(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("name", "harm", "said"),
    [
        ("cache/00001.npy", flip_a_bit, "00001.npy is damaged"),
        ("cache/index.json", lambda path: path.write_text(""), "generate:"),
        ("checkpoint.safetensors", flip_a_bit, "Training starts again"),
        ("untrained/model.safetensors", lambda path: path.write_text(""), "prune:"),
    ],
)
def test_damage_is_found_and_mended(
    arguments, unbroken, tmp_path, command, monkeypatch, name, harm, said
):
    interrupt_training(monkeypatch, at=8)
    assert command(*arguments, tmp_path)[0] == 130
    harm(tmp_path / name)
    code, _, err = command(*arguments, tmp_path, "--until", "export")
    assert code == 0 and said in err
    assert_same(tmp_path, unbroken)


def test_a_finished_run_redoes_only_what_has_changed(
    arguments, unbroken, gguf_of, tmp_path, command
):
    run, rival = shutil.copytree(unbroken, tmp_path / "run"), tmp_path / "rival.gguf"
    (run / "draft.gguf").write_bytes(b"GGUF")
    (run / "README.md").write_text("mine")
    agreements = []
    for seed in (0, 1):
        shutil.copy(gguf_of(seed=seed), rival)
        code, shown, said = command(*arguments, run, "--against", rival, "--json")
        assert code == 0 and "train: done earlier" in said
        agreements.append(json.loads(shown)["drafts"][1]["agreement"])
    assert agreements[0] > 0.9 > agreements[1] and (run / "README.md").read_text() == "mine"
    assert_same(run, unbroken)


def test_a_choice_by_timing_is_made_once():
    assert [remembered("which", ["a", "b"], lambda n=n: n) for n in (1, 0)] == [1, 1]
    assert remembered("which", ["a", "c"], lambda: 0) == 0


@pytest.mark.parametrize("first", [{"size": "40%"}, {"method": "medusa"}, {"method": "prune"}])
def test_a_repeat_keeps_the_method_and_the_size(gguf_of, tmp_path, first):
    options = {"tokens": "1k", "out": tmp_path, "thinking": False}
    began = distill.run(gguf_of(), until="generate", **first, **options)["run"]
    again = distill.run(gguf_of(), until="prune", **options)["run"]
    assert again["stages"]["generate"] == began["stages"]["generate"] and again["stages"]["prune"]
    with pytest.raises(distill.DistillError, match="was started with"):
        distill.run(gguf_of(), size="70%", **options)
    with pytest.raises(distill.DistillError, match="started with thinking False, not True"):
        distill.run(gguf_of(), **options | {"thinking": True})


def test_a_run_keeps_its_text_when_a_release_reads_its_data_otherwise(gguf_of, tmp_path, capsys):
    (data := tmp_path / "rows.txt").write_text("".join(f"What is {n} less 1?\n" for n in range(20)))
    out = tmp_path / "run"
    options = {"size": "50%", "tokens": "1k", "out": out, "data": [data]}

    def text():
        return {file.name: file.read_bytes() for file in (out / "cache").iterdir()}

    began = distill.run(gguf_of(), until="generate", **options)["run"]
    written = text()
    state = json.loads((out / "run.json").read_text())
    assert written and state["held_out_rows"] == 4
    state["fingerprints"]["data"] = "as another release read the same file"
    (out / "run.json").write_text(json.dumps(state))
    capsys.readouterr()

    again = distill.run(gguf_of(), until="prune", **options)["run"]
    assert again["stages"]["generate"] == began["stages"]["generate"] and again["stages"]["prune"]
    assert text() == written
    said = capsys.readouterr().err  # It may have trained on the rows that would be held out now.
    assert "reads --data otherwise" in said and "held out" not in said

    data.write_text(data.read_text().replace("less", "plus"))
    with pytest.raises(distill.DistillError, match="another data"):
        distill.run(gguf_of(), until="prune", **options)
