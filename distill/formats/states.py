"""Keeps as many of the teacher's hidden states as fit, so that it need not read a text again.

Each sample has a place of its own, with a hash of its tokens and states. So the file needs no
index, several workers may fill it, and what is missing, stale or torn is simply read again.
"""

from contextlib import suppress
from pathlib import Path

import numpy as np
from xxhash import xxh3_64

from distill.formats.samples import Sample
from distill.util.files import atomic

_HASH = 8  # bytes
_PIECE = 1 << 24


class StateFile:
    """`key` names the teacher and its layers, and a row has so many `features`, and their size."""

    def __init__(self, folder: Path, key: str, features: int, most_bytes: int) -> None:
        self.path = folder / f"states-{key}.bin"
        self.features = features
        self.most_bytes = most_bytes

    def has_room(self, samples: int, rows: int) -> bool:
        return self._offset(samples, rows) <= self.most_bytes

    def get(self, number: int, row: int, sample: Sample) -> np.ndarray | None:
        """The sample has this `number`, and starts at this `row` of the text."""
        features = np.empty((len(sample), self.features + 1), "<f2")
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._offset(number, row))
            stored = file.read(_HASH)
            if file.readinto(features.data) == features.nbytes and stored == _hash(
                sample, features
            ):
                return features
        return None

    def put(self, number: int, row: int, sample: Sample, features: np.ndarray) -> None:
        if not self.has_room(number + 1, row + len(sample)):
            return
        features = np.ascontiguousarray(features, "<f2")
        with suppress(OSError):  # A full disk only makes the teacher read it again.
            self.path.touch()
            with self.path.open("r+b") as file:
                file.seek(self._offset(number, row))
                file.writelines([_hash(sample, features), features.data])

    def copy(self, folder: Path, samples: int, rows: int) -> None:
        """Takes those of the first samples from its like in another `folder`, if it has one."""
        end = min(self._offset(samples, rows), self.most_bytes)
        with suppress(OSError), (folder / self.path.name).open("rb") as theirs:  # noqa: SIM117
            with atomic(self.path) as scratch, scratch.open("wb") as ours:
                while piece := theirs.read(min(end - ours.tell(), _PIECE)):
                    ours.write(piece)

    def _offset(self, samples: int, rows: int) -> int:
        return _HASH * samples + 2 * (self.features + 1) * rows


def _hash(sample: Sample, features: np.ndarray) -> bytes:
    value = xxh3_64(sample["token"].tobytes())
    value.update(features.data)
    return value.digest()
