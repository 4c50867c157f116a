"""The cache holds the teacher's text and its distribution, in shards that are never changed."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from distill.formats.migrations import migrate_cache
from distill.formats.samples import (
    ROW,
    Role,
    Sample,
    Samples,
    has_features,
    row_type,
    states_of,
    with_features,
    written,
)
from distill.formats.states import StateFile
from distill.util.errors import Damaged, DistillError
from distill.util.files import atomic, check_format, checksum, link_or_copy, read_json, write_text

FORMAT = 4

_HELD_OUT_EVERY = 24
_MOST_HELD_OUT = 256

ReadStates = Callable[[Sample], np.ndarray]


@dataclass
class Shard:
    lengths: list[int]  # of its samples
    source: str = "teacher"  # or "recording", "corpus", "writer", or "run" and which of --data's
    scripts: int = 0  # The teacher had been given so many by its end. One may leave no sample.
    passages: int = 0  # So many of the corpus had been read.
    crc32: int | None = None
    modified: int = 0  # Its file had this time when it last matched the checksum.
    written: int = 0  # tokens that have a distribution
    unanswered: list[int] | None = None  # samples; None until they have been counted

    def count(self, samples: Sequence[Sample]) -> None:
        self.written = written(samples)
        self.unanswered = [n for n, own in enumerate(samples) if Role.ANSWER not in own["role"]]


class Cache:
    """`fingerprint` names the teacher, template and data; another one's shards are refused."""

    def __init__(
        self,
        folder: Path,
        fingerprint: str,
        states: StateFile | None = None,
        vocabulary: str | None = None,
    ) -> None:
        self.folder = folder
        self.states = states
        self.shards: list[Shard] = []
        self.vocabulary = vocabulary  # a fingerprint, for a run that takes over this text
        self._index = folder / "index.json"
        self._fingerprint = fingerprint
        self._stride = _HELD_OUT_EVERY
        with suppress(FileNotFoundError, Damaged):  # Without a sound index, the cache is empty.
            self._load()

    @property
    def written(self) -> int:
        return sum(shard.written for shard in self.shards)

    def written_by(self, source: str) -> int:
        return sum(shard.written for shard in self.shards if shard.source.startswith(source))

    @property
    def scripts(self) -> int:
        return self.shards[-1].scripts if self.shards else 0

    @property
    def passages(self) -> int:
        return self.shards[-1].passages if self.shards else 0

    @property
    def row(self) -> np.dtype:
        """New samples should come with the teacher's states, for as long as those can be kept."""
        keeps = self.states and self.states.has_room(*self._size)
        return row_type(self.states.features) if self.states and keeps else ROW

    def append(
        self,
        samples: list[Sample],
        scripts: int | None = None,
        *,
        passages: int | None = None,
        source: str = "teacher",
    ) -> None:
        with atomic(path := self._path(len(self.shards))) as scratch, scratch.open("wb") as file:
            np.save(file, np.concatenate([with_features(sample, None) for sample in samples]))
        number, row = self._size
        for sample in samples:
            if self.states and has_features(sample):
                self.states.put(number, row, sample, states_of(sample))
            number, row = number + 1, row + len(sample)
        shard = Shard(
            [*map(len, samples)], source, scripts or self.scripts, passages or self.passages
        )
        shard.count(samples)
        shard.crc32, shard.modified = checksum(path), path.stat().st_mtime_ns
        self.shards.append(shard)
        self._save()

    def adopt(self, other: "Cache", numbers: Sequence[int], source: str) -> None:
        """Takes some shards of another cache, with no second copy where the disk has links."""
        if not self.shards:  # The same samples are then held out.
            self._stride = other._stride
        for number in numbers:
            link_or_copy(other._path(number), self._path(len(self.shards)))
            shard = replace(other.shards[number], scripts=self.scripts, passages=self.passages)
            self.shards.append(replace(shard, source=source))
        self._save()

    def copy_states(self, other: "Cache") -> None:
        """All of its text is the start of the `other`'s, so it has the same places in both."""
        if self.states and not self.states.path.exists():
            self.states.copy(other.folder, *self._size)

    def damaged(self) -> int | None:
        """Gives the number of the first shard that is lost, or has changed."""
        return next((n for n in range(len(self.shards)) if not self._is_sound(n)), None)

    def roll_back(self) -> Path | None:
        """Drops the first damaged shard and all after it, and names that shard."""
        before = [shard.modified for shard in self.shards]
        if (damaged := self.damaged()) is not None:
            del self.shards[damaged:]
        if before != [shard.modified for shard in self.shards]:
            self._save()
        return None if damaged is None else self._path(damaged)

    def samples(self, read_states: ReadStates | None = None) -> Samples:
        """With `read_states` they have the teacher's states. It gives those that are not kept."""
        lengths = np.fromiter(chain.from_iterable(shard.lengths for shard in self.shards), int)
        starts = np.append(0, lengths.cumsum())
        firsts = self._firsts

        def read(number: int) -> Sample:
            shard = int(firsts.searchsorted(number, "right")) - 1
            row = int(starts[number])
            sample = self._rows(shard)[row - starts[firsts[shard]] :][: lengths[number]]
            if not (read_states and self.states):
                return with_features(sample, None)
            if has_features(sample) and self.shards[shard].source == "teacher":
                # Before format 4, a head's states lay in its shards. It does not read their size.
                return with_features(sample, np.pad(sample["features"], ((0, 0), (0, 1))))
            if (features := self.states.get(number, row, sample)) is None:
                self.states.put(number, row, sample, features := read_states(sample))
            return with_features(sample, features)

        return Samples(read, np.arange(len(lengths)), lengths)

    def split(self, read_states: ReadStates | None = None) -> tuple[Samples, Samples]:
        """Gives samples to train on, and samples with answers that are held out."""
        samples = self.samples(read_states)
        if len(answered := self._answered) < 2:
            raise DistillError("the teacher wrote too little. Raise --budget or --tokens.")
        # The stride only doubles, so that more text never holds out what was trained on.
        doublings = (len(answered) // (self._stride * 2 * _MOST_HELD_OUT)).bit_length()
        held = answered[:: self._stride << doublings]
        return samples[np.delete(np.arange(len(samples)), held)], samples[held]

    @property
    def _size(self) -> tuple[int, int]:
        """Counts its samples and their rows."""
        return int(self._firsts[-1]), sum(sum(shard.lengths) for shard in self.shards)

    @property
    def _firsts(self) -> np.ndarray:
        """Gives the number of each shard's first sample, and then the count of all."""
        return np.cumsum([0, *(len(shard.lengths) for shard in self.shards)])

    @property
    def _answered(self) -> np.ndarray:
        *firsts, count = self._firsts
        shards = zip(firsts, self.shards, strict=True)
        return np.delete(
            np.arange(count), [at + n for at, shard in shards for n in shard.unanswered or ()]
        )

    def _path(self, number: int) -> Path:
        return self.folder / f"{number:05}.npy"

    def _rows(self, number: int) -> np.ndarray:
        """Its file stays open for as long as any part of the result is held."""
        with suppress(FileNotFoundError, ValueError, EOFError):
            rows = np.asarray(np.load(self._path(number), mmap_mode="r"))
            if rows.shape == (sum(self.shards[number].lengths),):
                return rows
        raise Damaged(f"{self._path(number)} is missing or damaged. Repeat the command to mend it.")

    def _is_sound(self, number: int) -> bool:
        """A file that still has its time is not read."""
        shard, path = self.shards[number], self._path(number)
        with suppress(Damaged, FileNotFoundError):
            if (modified := path.stat().st_mtime_ns) != shard.modified:
                self._rows(number)
                if shard.crc32 not in (None, value := checksum(path)):
                    return False
                shard.crc32, shard.modified = value, modified
            return True
        return False

    def _load(self) -> None:
        index = migrate_cache(check_format(read_json(self._index), FORMAT, self._index))
        if index["fingerprint"] != self._fingerprint:
            raise DistillError(f"{self.folder} holds another teacher's text. Use another --out.")
        self.vocabulary = self.vocabulary or index["vocabulary"]
        self.shards = [Shard(**shard) for shard in index["shards"]]
        for number, shard in enumerate(self.shards):
            if shard.unanswered is None:
                with suppress(Damaged):
                    shard.count(np.split(self._rows(number), np.cumsum(shard.lengths)[:-1]))
        # Format 1 derived it from the amount of text, which could not grow.
        self._stride = index["stride"] or max(
            _HELD_OUT_EVERY, len(self._answered) // _MOST_HELD_OUT
        )

    def _save(self) -> None:
        names = {"format": FORMAT, "fingerprint": self._fingerprint, "vocabulary": self.vocabulary}
        shards = [vars(shard) for shard in self.shards]
        write_text(self._index, json.dumps(names | {"stride": self._stride, "shards": shards}))
