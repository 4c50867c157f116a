"""A recording is a folder of a target's answers, each with the distributions that it came from."""

import json
import secrets
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from distill.formats.record import Record
from distill.formats.samples import ROW, Sample
from distill.util.errors import DistillError
from distill.util.files import atomic, check_format, read_json, write_json
from distill.util.locking import LOCK
from distill.util.progress import note

FORMAT = 2
INDEX = "recording.json"

USUAL_LIMIT = 1 << 30

Turns = list[dict[str, Any]]

_PRIVATE_FOLDER = 0o700
_PRIVATE_FILE = 0o600


class Index(Record):
    format: int
    id: str  # A run knows a recording by this, since its answers come and go.
    target: str
    fingerprint: str  # of the target
    vocabulary: str  # a digest of its tokens
    limit: int | None = None  # bytes; from version 2


@dataclass(frozen=True)
class Exchange:
    """The `answer` has a row for the prompt's last token, and one for each that followed it."""

    messages: Turns
    prompt: np.ndarray
    answer: Sample
    tools: Turns = field(default_factory=list)

    def sample(self) -> Sample:
        given = np.zeros(len(self.prompt) - 1, ROW)
        given["token"] = self.prompt[:-1]
        return np.concatenate([given, self.answer])


def is_recording(source: str | Path) -> bool:
    return (Path(source).expanduser() / INDEX).is_file()


class Recording:
    def __init__(self, folder: Path) -> None:
        path = folder / INDEX
        self.folder = folder
        self.index = Index.from_json(check_format(read_json(path), FORMAT, path), dict, path)

    @classmethod
    def claim(cls, folder: Path) -> None:
        """Makes the folder private, and refuses one that holds anything but a recording."""
        if folder.exists() and not is_recording(folder):  # noqa: SIM102
            if folder.is_file() or not all(map(_is_scratch, folder.iterdir())):
                raise DistillError(f"{folder} exists and is no recording. Choose another --record.")
        folder.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)
        folder.chmod(_PRIVATE_FOLDER)

    @classmethod
    def start(cls, folder: Path, target: str, fingerprint: str, vocabulary: str) -> "Recording":
        """`folder` was claimed, and has no recording yet."""
        names = {"target": target, "fingerprint": fingerprint, "vocabulary": vocabulary}
        write_json(folder / INDEX, {"format": FORMAT, "id": secrets.token_hex(8)} | names)
        return cls(folder)

    @property
    def limit(self) -> int:
        return self.index.limit or USUAL_LIMIT

    def update(self, fingerprint: str, limit: int) -> None:
        changes = {"format": FORMAT, "fingerprint": fingerprint, "limit": limit}
        self.index = self.index.model_copy(update=changes)
        write_json(self.folder / INDEX, self.index.to_json())

    def beyond(self, limit: int) -> list[int]:
        """Gives the sizes of the oldest answers, which this limit leaves no room for."""
        sizes = [path.stat().st_size for path in self.files()]
        return sizes[: sum(total > limit for total in accumulate(reversed(sizes)))]

    def files(self) -> list[Path]:
        """Lists the exchanges, oldest first."""
        return sorted(self.folder.glob(f"{'[0-9]' * 12}.npz"))

    def write(self, number: int, exchange: Exchange) -> Path:
        said = {"messages": exchange.messages} | (
            {"tools": exchange.tools} if exchange.tools else {}
        )
        arrays: Any = {n: np.frombuffer(json.dumps(v).encode(), np.uint8) for n, v in said.items()}
        with atomic(path := self.folder / f"{number:012}.npz") as scratch:
            scratch.touch(_PRIVATE_FILE)
            with scratch.open("wb") as file:
                np.savez(file, prompt=exchange.prompt, answer=exchange.answer, **arrays)
        return path

    def newest_first(self) -> Iterator[Exchange]:
        for path in reversed(self.files()):
            with suppress(FileNotFoundError):  # The server may have just made room.
                try:
                    with np.load(path) as arrays:
                        messages = json.loads(arrays["messages"].tobytes())
                        tools = json.loads(arrays["tools"].tobytes()) if "tools" in arrays else []
                        exchange = Exchange(messages, arrays["prompt"], arrays["answer"], tools)
                except (zipfile.BadZipFile, ValueError, KeyError, EOFError):
                    note(f"{path} is damaged, and is left out.")
                else:
                    yield exchange


def _is_scratch(path: Path) -> bool:
    return path.name == LOCK or path.match(f".{INDEX}.*.partial")
