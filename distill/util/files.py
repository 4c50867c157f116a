"""A write here either completes or leaves the old state alone."""

import ctypes
import errno
import hashlib
import json
import os
import shutil
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from platformdirs.unix import Unix

from distill.util.errors import Damaged, DistillError
from distill.util.hashing import hash_file, stamp_of
from distill.util.privacy import make_private, private_folder
from distill.util.progress import note
from distill.util.scratch import PATTERN, clear_abandoned, held_folder
from distill.util.units import show_bytes

LARGEST_JSON = 256 << 20

_WORTH_REMEMBERING = 1 << 20  # bytes
_SLOW_TO_HASH = 8 << 30
_WEEK = 7 * 24 * 3600
_AT_FDCWD = -100
_EXCHANGE = 2


def cache_home() -> Path:
    """It follows XDG on macOS too, as the hub's cache does."""
    return Path(os.environ.get("DISTILL_CACHE") or Unix("draftsmith").user_cache_dir)


@contextmanager
def atomic(path: Path, ours: Sequence[str] = (), *, private: bool = False) -> Iterator[Path]:
    """Yields a scratch path; the file or folder made there becomes `path` on success.

    A folder keeps what else was in it, except for files whose names match a pattern in `ours`.
    """
    path = path.resolve() if path.is_dir() else path
    try:
        with held_folder(path.parent, path.name) as scratch:
            yield scratch
            if private:
                make_private(scratch)
            for made in (*scratch.rglob("*"), scratch):
                _sync(made)
            if scratch.is_dir() and path.is_dir():
                _carry_over(path, scratch, ours)  # It carries the folder's mode too.
                _exchange(private_folder(scratch) if private else scratch, path)
            else:
                scratch.replace(path)
            _sync(path.parent)
    except OSError as error:
        if error.filename:
            raise
        number = error.errno or errno.ENOSPC  # numpy says only that it wrote too little.
        raise OSError(number, os.strerror(number), str(path)) from error


def link_or_copy(source: Path, path: Path) -> None:
    with atomic(path) as scratch:
        try:
            scratch.hardlink_to(source)
        except OSError:  # They lie on different disks, or on one that has no links.
            shutil.copyfile(source, scratch)


def _sync(path: Path) -> None:
    """Without this, a power cut could leave empty what `run.json` calls done."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems can't.
            raise
    finally:
        os.close(descriptor)


def _carry_over(old: Path, new: Path, ours: Sequence[str]) -> None:
    def replaced(folder: str, names: list[str]) -> list[str]:
        patterns = ours if Path(folder) == old else ()
        there = new / Path(folder).relative_to(old)
        return [n for n in names if (there / n).is_file() or any(map(Path(n).match, patterns))]

    def link(source: str, copy: str) -> None:
        try:
            os.link(source, copy)
        except OSError:
            shutil.copy2(source, copy)

    shutil.copytree(old, new, True, replaced, link, dirs_exist_ok=True)


def _exchange(new: Path, old: Path) -> None:
    """Linux swaps two folders in one step. Elsewhere a crash can leave the old one aside, whole."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    if not swap or swap(_AT_FDCWD, os.fsencode(new), _AT_FDCWD, os.fsencode(old), _EXCHANGE):
        aside = old.rename(old.with_name(f".{old.name}.{os.getpid()}.old"))
        try:
            new.rename(old)
        finally:
            aside.rename(new if old.exists() else old)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yields a hidden folder, and removes it afterwards. The system's own may be in memory."""
    if parent.is_relative_to(cache_home()):
        _clear_cache()
    with held_folder(parent, "scratch") as folder:
        folder.mkdir()
        yield folder


def _clear_cache() -> None:
    """A model that is edited converts into another folder, so nothing may return to the first."""
    home = cache_home()
    found = [path for depth in range(3) for path in home.glob("*/" * depth + PATTERN)]
    clear_abandoned(found)
    with suppress(OSError):  # Older releases' scratch folders name no owner.
        old = (p for p in found if p.match(".????????.partial") and p.is_dir())
        clear_abandoned((p for p in old if time.time() - p.stat().st_mtime > _WEEK), unmarked=True)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str, *, private: bool = False) -> None:
    with atomic(path, private=private) as scratch:
        scratch.write_text(text, "utf-8", "replace")


def write_json(path: Path, value: Any, *, private: bool = False) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n", private=private)


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > LARGEST_JSON:
        raise DistillError(f"{path} is over {LARGEST_JSON >> 20} MiB, the limit. Restore the file.")
    try:
        value = json.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        require_fetched(path)
        raise Damaged(f"{path} is not valid JSON ({error}). Restore the file.") from None
    if not isinstance(value, dict):
        raise Damaged(f"{path} should hold a JSON object. Restore the file.")
    return value


def require_fetched(path: Path) -> None:
    """Raises if a file that could not be read is only a Git LFS pointer."""
    with path.open("rb") as file:
        if file.read(24).startswith(b"version https://git-lfs"):
            raise DistillError(f"{path} is a Git LFS pointer. Fetch the real file: git lfs pull")


def checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            value = zlib.crc32(block, value)
    return value


def check_format(record: dict[str, Any], known: int, path: Path) -> dict[str, Any]:
    """`known` is the newest format. Each earlier one is a subset of it."""
    if record.get("format") not in range(1, known + 1):
        raise DistillError(
            f"{path} has format {record.get('format')}, and this release reads up to {known}. "
            "Upgrade draftsmith, or use another folder."
        )
    return record


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def fingerprint(paths: Sequence[Path]) -> str:
    """Identifies files by all that they hold, wherever they lie. A large one is read only once."""
    files = [_Hashed(path) for path in paths]
    if (unread := sum(file.size for file in files if not file.remembered)) > _SLOW_TO_HASH:
        note(f"Hashing {show_bytes(unread)} in {paths[0].parent}, once.")
    return digest([file.remembered or file.read() for file in files])


class _Hashed:
    """Keeps a file's hash in the cache, for as long as the file has the same stamp."""

    def __init__(self, path: Path) -> None:
        status = path.stat()
        self.size = status.st_size
        self.remembered: str | None = None
        self._path = path
        self._stamp = stamp_of(status) if self.size >= _WORTH_REMEMBERING else None
        self._kept = cache_home() / "hashes" / f"{digest(str(path.resolve()))}.json"
        with suppress(OSError, DistillError):
            if self._stamp and (kept := read_json(self._kept)).get("stamp") == self._stamp:
                self.remembered = kept.get("xxh3")

    def read(self) -> str:
        if not self._stamp:
            return hash_file(self._path)
        with suppress(OSError):
            _sync(self._path)  # A write through a memory map moves the times only on a clean page.
        value = hash_file(self._path)
        with suppress(OSError):  # The cache may be read-only.
            write_json(self._kept, {"stamp": self._stamp, "xxh3": value}, private=True)
        return value
