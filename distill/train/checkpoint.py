"""Everything that training needs to go on, in a file for each worker."""

import json
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from distill.compute import team
from distill.errors import DistillError
from distill.files import atomic, check_format

FORMAT = 2

_WEIGHTS = "model.safetensors"

Groups = dict[str, dict[str, Tensor]]


@dataclass
class Position:
    accumulate: int = 1  # batches in a step, whatever the size of the team
    step: int = 0
    tokens: int = 0
    flops: float = 0
    stepping_seconds: float = 0
    done: float = 0  # the share of the schedule
    curve: list[dict[str, float]] = field(default_factory=list)


def save(path: Path, position: Position, groups: Groups, sharded: set[str]) -> None:
    """The leader's file is replaced last, and names the step whose parts go with it."""
    tensors = {
        f"{group}:{name}": t.detach()
        for group, named in groups.items()
        for name, t in named.items()
    }
    if team.rank():
        own = {key: t for key, t in tensors.items() if _is_among(key, sharded) and t.dim()}
        with atomic(_part(path, position.step, team.rank())) as scratch:
            save_file(own, scratch)
    team.everyones("written")
    if not team.rank():
        record = json.dumps({"format": FORMAT, "parts": team.size(), **asdict(position)})
        with atomic(path) as scratch:
            save_file(tensors, scratch, metadata={"draftsmith": record})
        current = {_part(path, position.step, rank) for rank in range(team.size())}
        for old in set(path.parent.glob(f"{path.stem}-*{path.suffix}")) - current:
            old.unlink()


def load(path: Path, sharded: set[str]) -> tuple[Position, Groups]:
    """This worker's share, however many wrote it."""
    groups: Groups = {}
    try:
        first = safe_open(path, "pt")
        record = check_format(json.loads(first.metadata()["draftsmith"]), FORMAT, path)
        others = (_part(path, record["step"], rank) for rank in range(1, record.pop("parts", 1)))
        parts = [(file, {*file.keys()}) for file in (first, *(safe_open(p, "pt") for p in others))]
        for key in first.keys():  # noqa: SIM118
            pieces = [file.get_tensor(key) for file, keys in parts if key in keys]
            tensor = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
            if _is_among(key, sharded) and tensor.dim():
                tensor = tensor[team.own_rows(len(tensor))].clone()
            group, name = key.split(":")
            groups.setdefault(group, {})[name] = tensor
    except (SafetensorError, FileNotFoundError):
        raise DistillError(f"{path} is damaged. Delete it, and training starts again.") from None
    del record["format"]
    return Position(**record), groups


def format_of(path: Path) -> int | None:
    """None if there is no sound checkpoint."""
    with suppress(SafetensorError, FileNotFoundError):
        return json.loads(safe_open(path, "pt").metadata()["draftsmith"])["format"]
    return None


def _part(path: Path, step: int, rank: int) -> Path:
    return path.with_stem(f"{path.stem}-{step}-{rank}")


def _is_among(key: str, weights: set[str]) -> bool:
    """The optimiser's keys end in their weight's name."""
    return key.partition(":")[2].rpartition("/")[2] in weights


def save_student(source: Path, folder: Path, changed: dict[str, Tensor]) -> None:
    """A copy of `source` with new values for those of these tensors that it has."""
    with atomic(folder) as scratch:
        shutil.copytree(source, scratch, ignore=shutil.ignore_patterns(_WEIGHTS))
        stored = load_file(source / _WEIGHTS)
        tensors = {name: changed.get(name, old).cpu() for name, old in stored.items()}
        save_file(tensors, scratch / _WEIGHTS, {"format": "pt"})
