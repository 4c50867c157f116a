"""Lets one process at a time work in a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from distill.util.errors import DistillError
from distill.util.scratch import PATTERN, clear_abandoned

LOCK = ".lock"


@contextmanager
def locked(folder: Path, refusal: str) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise DistillError(refusal) from None
    try:
        remove_partials(folder)  # An earlier process may have been killed.
        yield
    finally:
        lock.release()


def remove_partials(folder: Path) -> None:
    clear_abandoned(folder.rglob(PATTERN), unmarked=True)
