"""A checkpoint holds everything that training needs to go on.

What the workers share lies in a folder beside its file.
"""

import json
import shutil
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from distill.compute import distributed
from distill.formats.migrations import migrate_checkpoint
from distill.formats.rundir import parts_of
from distill.util.errors import Damaged
from distill.util.files import atomic, check_format, checksum, remove

FORMAT = 4

_WEIGHTS = "model.safetensors"

Groups = dict[str, dict[str, Tensor]]


@dataclass
class TrainState:
    accumulate: int = 1  # A step has this many batches, however many workers there are.
    step: int = 0
    tokens: int = 0
    flops: float = 0
    stepping_seconds: float = 0
    done: float = 0  # the share of the schedule
    curve: list[dict[str, float]] = field(default_factory=list)
    start: str | None = None  # a fingerprint of the draft that co-training began from
    recent_losses: list[float] = field(default_factory=list)
    divergences: int = 0  # It has gone back to a checkpoint so many times.


def save(
    path: Path, state: TrainState, groups: Groups, sharded: set[str], *, private: bool = False
) -> None:
    """The leader's file is replaced last, and names the step whose shards go with it."""
    tensors = {
        f"{group}:{name}": t.detach()
        for group, named in groups.items()
        for name, t in named.items()
    }
    parts = {key: t for key, t in tensors.items() if _is_among(key, sharded) and t.dim()}
    files = {}
    if parts:
        from distill.train import shards  # It takes a second.

        files = shards.save(_shards(path, state.step), parts)
    if not distributed.rank():
        record = json.dumps({"format": FORMAT, "shards": files, **asdict(state)})
        with atomic(path, private=private) as scratch:
            _save_with_checksum(
                {k: t for k, t in tensors.items() if k not in parts}, scratch, record
            )
        for old in set(parts_of(path)) - {_shards(path, state.step)}:
            remove(old)


def load(path: Path, sharded: set[str]) -> tuple[TrainState, Callable[[str], dict[str, Tensor]]]:
    """The function loads this worker's share of a group, however many workers wrote it."""
    record, files = _opened(path)
    has_shards = bool(record.pop("shards"))
    parts = [(file, {*file.keys()}) for file in files]

    def whole(key: str) -> Tensor:
        """Before format 4, each worker's rows were in a file like the leader's."""
        pieces = [file.get_tensor(key) for file, keys in parts if key in keys]
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]

    def own(key: str) -> Tensor:
        tensor = whole(key)
        is_shared = _is_among(key, sharded) and tensor.dim()
        return tensor[distributed.own_rows(len(tensor))].clone() if is_shared else tensor

    def group(name: str) -> dict[str, Tensor]:
        found = {key: own(key) for key in parts[0][1] if key.startswith(f"{name}:")}
        if has_shards:
            from distill.train import shards

            found |= shards.load(_shards(path, record["step"]), f"{name}:")
        return {key.partition(":")[2]: tensor for key, tensor in found.items()}

    return TrainState(**record), group


def verify(path: Path) -> None:
    """Reads all of every part. Before format 3, only a missing or short one can be told."""
    record, files = _opened(path)
    for file in files:
        metadata = file.metadata() or {}
        tensors = ((key, file.get_tensor(key)) for key in sorted(file.keys()))
        if "crc32" in metadata and metadata["crc32"] != _checksum(tensors, metadata["draftsmith"]):
            raise Damaged(f"{path} is damaged.")
    for name, value in record["shards"].items():
        if (
            not (shard := _shards(path, record["step"]) / name).is_file()
            or checksum(shard) != value
        ):
            raise Damaged(f"{shard} is missing or damaged.")


def _opened(path: Path) -> tuple[dict[str, Any], list[Any]]:
    try:
        first = safe_open(path, "pt")
        stored = check_format(json.loads(first.metadata()["draftsmith"]), FORMAT, path)
        record = migrate_checkpoint(stored)
        others = (f"{path.stem}-{record['step']}-{rank}" for rank in range(1, record.pop("parts")))
        files = [first, *(safe_open(path.with_stem(other), "pt") for other in others)]
    except (SafetensorError, FileNotFoundError, ValueError, KeyError, TypeError):
        raise Damaged(f"{path} is missing or damaged.") from None
    del record["format"]
    return record, files


def _checksum(tensors: Iterable[tuple[str, Tensor]], record: str) -> str:
    value = zlib.crc32(record.encode())
    for key, tensor in tensors:
        data = tensor.cpu().reshape(-1).view(torch.uint8).numpy()
        value = zlib.crc32(data.data, zlib.crc32(key.encode(), value))
    return str(value)


def _save_with_checksum(tensors: dict[str, Tensor], path: Path, record: str) -> None:
    value = _checksum(((key, tensors[key]) for key in sorted(tensors)), record)
    _save(tensors, path, {"draftsmith": record, "crc32": value})


def _save(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    """The library makes a file that only its owner can read, whatever the umask."""
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:  # a full disk
        raise OSError(f"can't write {path}: {error}") from None
    with suppress(OSError):  # Some disks keep no permissions.
        path.chmod(mode)


def format_of(path: Path) -> int | None:
    """Gives None if there is no sound checkpoint."""
    with suppress(SafetensorError, FileNotFoundError):
        return json.loads(safe_open(path, "pt").metadata()["draftsmith"])["format"]
    return None


def _shards(path: Path, step: int) -> Path:
    return path.with_name(f"{path.stem}-{step}.shards")


def _is_among(key: str, weights: set[str]) -> bool:
    """The optimiser's keys end in their weight's name."""
    return key.partition(":")[2].rpartition("/")[2] in weights


def save_student(
    source: Path, folder: Path, changed: dict[str, Tensor], added: dict[str, Tensor] | None = None
) -> None:
    """Copies `source`, with new values for those of these tensors that it has."""
    with atomic(folder) as scratch:
        shutil.copytree(source, scratch, ignore=shutil.ignore_patterns(_WEIGHTS))
        stored = load_file(source / _WEIGHTS)
        tensors = {
            name: changed.get(name, old).to("cpu", old.dtype) for name, old in stored.items()
        }
        _save(tensors | (added or {}), scratch / _WEIGHTS, {"format": "pt"})
