"""Everything that training needs to go on, in one file that is replaced whole."""

import json
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from distill.errors import DistillError
from distill.files import atomic, check_format

FORMAT = 1

_WEIGHTS = "model.safetensors"

Groups = dict[str, dict[str, Tensor]]


@dataclass
class Position:
    step: int = 0
    tokens: int = 0
    flops: float = 0
    stepping_seconds: float = 0
    done: float = 0  # the share of the schedule
    curve: list[dict[str, float]] = field(default_factory=list)


def save(path: Path, position: Position, groups: Groups) -> None:
    tensors = {
        f"{group}:{name}": t.detach()
        for group, named in groups.items()
        for name, t in named.items()
    }
    record = json.dumps({"format": FORMAT, **asdict(position)})
    with atomic(path) as scratch:
        save_file(tensors, scratch, metadata={"draftsmith": record})


def load(path: Path) -> tuple[Position, Groups]:
    groups: Groups = {}
    try:
        with safe_open(path, "pt") as file:
            record = check_format(json.loads(file.metadata()["draftsmith"]), FORMAT, path)
            for key in file.keys():  # noqa: SIM118
                group, name = key.split(":")
                groups.setdefault(group, {})[name] = file.get_tensor(key)
    except SafetensorError:
        raise DistillError(f"{path} is damaged. Delete it, and training starts again.") from None
    del record["format"]
    return Position(**record), groups


def save_student(source: Path, folder: Path, changed: dict[str, Tensor]) -> None:
    """A copy of `source` with new values for those of these tensors that it has."""
    with atomic(folder) as scratch:
        shutil.copytree(source, scratch, ignore=shutil.ignore_patterns(_WEIGHTS))
        stored = load_file(source / _WEIGHTS)
        tensors = {name: changed.get(name, old).cpu() for name, old in stored.items()}
        save_file(tensors, scratch / _WEIGHTS, {"format": "pt"})
