"""What a dead process left is cleared away, and what a live one is writing never is."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from distill.util import scratch
from distill.util.files import atomic, scratch_folder, write_text
from distill.util.locking import locked

WRITER = """
import pathlib, sys
from distill.util.files import atomic, scratch_folder
out = pathlib.Path(sys.argv[1])
with atomic(out) as result, scratch_folder(out.parent) as folder:
    (folder / "part").write_text("first, ")
    result.write_text("")
    print(flush=True)
    result.write_text(input() + (folder / "part").read_text())
"""


@contextmanager
def writing(path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WRITER, path], **pipes) as writer:
        writer.stdout.readline()
        yield writer


def kill_while_writing(path):
    with writing(path) as writer:
        writer.kill()
    assert len(list(path.parent.glob(".*.partial"))) >= 2
    return writer.pid


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".lock")


@pytest.mark.parametrize(
    "enter", [scratch_folder, lambda f: locked(f, ""), lambda f: scratch.held_folder(f, "other")]
)
def test_only_the_dead_are_cleared(tmp_path, enter):
    with writing(tmp_path / "live") as live:
        kill_while_writing(tmp_path / "dead")
        with enter(tmp_path):
            pass
        live.communicate("then\n")
    assert names(tmp_path) == ["live"] and (tmp_path / "live").read_text() == "thenfirst, "


def test_a_conversion_that_is_never_repeated_goes_with_the_next_one(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTILL_CACHE", str(tmp_path))
    kill_while_writing(tmp_path / "gguf-2/edited-since/model.gguf")
    (old := tmp_path / "gguf-2/edited-since/.k2j4_x9a.partial").mkdir()
    (recent := tmp_path / ".p0q1r2s3.partial").mkdir()
    os.utime(old, (1, 1))
    with scratch_folder(tmp_path / "gguf-2/another"):
        pass
    assert list(tmp_path.rglob(".*.partial")) == [recent]


def test_an_older_releases_leftover_goes_and_a_users_file_stays(tmp_path):
    dead = kill_while_writing(tmp_path / "model")
    kept = [".download.partial", f".model.{os.getppid()}.partial", f".film.{dead}.partial"]
    for name in (*kept, f".model.{dead}.partial"):
        (tmp_path / name).touch()
    write_text(tmp_path / "model", "")
    assert names(tmp_path) == sorted([*kept, "model"])


def test_writers_that_race_all_finish(tmp_path):
    def write(number):
        with atomic(tmp_path / str(number % 7)) as result:
            result.write_text(str(number % 7))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write, range(300)))
    assert [(tmp_path / name).read_text() for name in names(tmp_path)] == list("0123456")


def test_a_crowded_folder_is_not_listed_for_each_file(tmp_path, monkeypatch):
    listed, listdir = [], os.listdir
    monkeypatch.setattr(scratch, "_MANY", 5)
    monkeypatch.setattr(os, "listdir", lambda folder: listed.append(folder) or listdir(folder))
    for number in range(20):
        write_text(tmp_path / str(number), "")
    assert listed.count(tmp_path) == 7


@pytest.mark.parametrize("name", ["\N{GRINNING FACE}" * 63, ".lock", "a\nb"])
def test_any_name_can_be_written(tmp_path, name):
    write_text(tmp_path / name, "text")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["text"]
