"""A replaced folder is whole at every moment, and keeps what the user put in it."""

import ctypes
import os
from pathlib import Path

import pytest

from distill.util.files import atomic


def contents(folder):
    return {str(f.relative_to(folder)): f.read_text() for f in folder.rglob("*") if f.is_file()}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_folder_keeps_what_is_not_ours(tmp_path, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr(ctypes, "CDLL", lambda _: None)
    users = {"notes.txt": "mine", "more/weights": "mine too"}
    fill(folder := tmp_path / "draft", users | {"weights": "old", "vocab": "stale"})
    with atomic(folder, ours=["vocab"]) as scratch:
        fill(scratch, {"weights": "new"})
    assert contents(folder) == users | {"weights": "new"}
    assert list(tmp_path.iterdir()) == [folder]


def test_a_failed_replacement_leaves_the_old_folder(tmp_path, monkeypatch):
    rename = Path.rename

    def failing(path, target):
        if path.parents[1].suffix == ".partial":
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(ctypes, "CDLL", lambda _: None)
    monkeypatch.setattr(Path, "rename", failing)
    fill(folder := tmp_path / "draft", {"weights": "old"})
    with pytest.raises(KeyboardInterrupt), atomic(folder) as scratch:
        fill(scratch, {"weights": "new"})
    assert contents(tmp_path) == {"draft/weights": "old"}


def test_files_are_synced_before_they_take_their_place(tmp_path, monkeypatch):
    folder, synced = tmp_path / "draft", {}
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.update({os.fstat(fd).st_ino: folder.exists()})
    )
    with atomic(folder) as scratch:
        fill(scratch, {"weights": "new"})
    assert [synced[path.stat().st_ino] for path in (folder / "weights", tmp_path)] == [False, True]
