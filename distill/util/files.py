"""A write here either completes or leaves the old state alone."""

import hashlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distill.util.errors import Damaged, DistillError

LARGEST_JSON = 256 << 20


def cache_home() -> Path:
    if home := os.environ.get("DISTILL_CACHE"):
        return Path(home)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "draftsmith"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a scratch path; the file or folder made there becomes `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield scratch
        if scratch.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        scratch.replace(path)
    finally:
        remove(scratch)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yields a hidden folder, and removes it afterwards. The system's own may be in memory."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent, prefix=".", suffix=".partial") as folder:
        yield Path(folder)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8", errors="replace") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave it empty


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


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


def fingerprint(paths: list[Path]) -> str:
    """Identifies files by size and evenly spread samples: quick at any size, stable when moved."""
    state = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        state.update(str(size).encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(size // 256, 1 << 16)):
                file.seek(offset)
                state.update(file.read(1 << 16))
    return state.hexdigest()[:16]
