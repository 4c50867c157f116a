"""Unfinished work lies in a hidden folder that its process keeps locked.

The system frees a dead process's locks, so whoever comes next can tell what to clear away. That
also holds between containers that share a disk, where a process's number says nothing.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import BaseFileLock, FileLock, Timeout

PATTERN = ".*.partial"

_LOCK = "lock"
_WORK = "work"
_HELD = re.compile(r"\..*\.draftsmith-\w+\.partial", re.DOTALL)
_NUMBERED = re.compile(r"\..+\.(\d{1,7})\.partial")  # Older releases gave their process's number.
_LONGEST_NAME = 48  # characters, of up to four bytes
_MANY = 1000  # entries

_crowded: set[Path] = set()


@contextmanager
def held_folder(parent: Path, name: str) -> Iterator[Path]:
    """Yields a path in a private folder under `parent`. The folder is removed afterwards."""
    parent.mkdir(parents=True, exist_ok=True)
    _clear_beside(parent / name)
    prefix = f".{name[:_LONGEST_NAME]}.draftsmith-"
    while True:
        folder = Path(tempfile.mkdtemp(".partial", prefix, parent.absolute()))
        lock = FileLock(folder / _LOCK, thread_local=False)
        try:
            if _claim(folder, lock):
                yield folder / _WORK / name
                return
        finally:
            _remove(folder, lock)


def _claim(folder: Path, lock: BaseFileLock) -> bool:
    """Fails if another process clears the folder away before it is locked."""
    try:
        (folder / _WORK).mkdir()
    except FileNotFoundError:
        return False
    try:
        lock.acquire(timeout=0)
    except (Timeout, FileNotFoundError):
        return False
    except (OSError, NotImplementedError):  # Where nobody can lock, nobody clears either.
        pass
    return (folder / _WORK).exists()


def clear_abandoned(paths: Iterable[Path], *, unmarked: bool = False) -> None:
    """Removes what dead processes left. `unmarked` also removes what names no owner."""
    for path in list(paths):
        with suppress(OSError, NotImplementedError):  # It is in use, or it is another user's.
            if _HELD.fullmatch(path.name) and not path.is_symlink():
                lock = FileLock(path / _LOCK)
                lock.acquire(timeout=0)
                _remove(path, lock)
            elif _has_died(path) if _NUMBERED.fullmatch(path.name) else unmarked:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _has_died(numbered: Path) -> bool:
    number = int(numbered.name.split(".")[-2])
    return number == os.getpid() or not psutil.pid_exists(number)


def _clear_beside(path: Path) -> None:
    """A crowded folder is listed only once, or filling it would take quadratic time."""
    if (folder := path.parent) not in _crowded:
        with suppress(OSError):
            names = os.listdir(folder)  # noqa: PTH208
            ours = (n for n in names if _HELD.fullmatch(n) or n.startswith(f".{path.name}."))
            clear_abandoned(folder / name for name in ours)
            if len(names) > _MANY:
                _crowded.add(folder)


def _remove(folder: Path, lock: BaseFileLock) -> None:
    shutil.rmtree(folder / _WORK, ignore_errors=True)
    with suppress(OSError):
        (folder / _LOCK).unlink()
    lock.release()
    with suppress(OSError):
        folder.rmdir()
