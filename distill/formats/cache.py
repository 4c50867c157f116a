"""The cache holds the teacher's text and its distribution, in memory-mapped shards."""

from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from distill.formats.migrations import migrate_cache
from distill.util.errors import Damaged, DistillError
from distill.util.files import atomic, check_format, checksum, read_json, write_json
from distill.util.tokens import shared_prefix

FORMAT = 3
TOP_K = 32

# One row a token. `top` and `logprob` describe the token that comes next; what they leave of the
# probability is the tail's mass. A sample is the rows of one conversation.
ROW = np.dtype([("token", "<i4"), ("role", "u1"), ("top", "<i4", TOP_K), ("logprob", "<f2", TOP_K)])
Sample = np.ndarray

MOST_BYTES = 8 << 30
REFILL_SHARE = 0.5  # Text that outgrows the cache comes in parts of this share of its limit.
USUAL_OPENING = 96  # A template puts up to so many tokens before the first prompt.
_WHOLE_EVERY = 8
_LONGEST_JOINED = 2048


def row_type(features: int) -> np.dtype:
    """For a head, a row also has the teacher's hidden states at its token."""
    return np.dtype([*ROW.descr, ("features", "<f2", (features,))]) if features else ROW


def cache_bytes(tokens: int, features: int, free: int) -> tuple[int, int]:
    """Gives the size that the text should reach on disk, and the cache's limit.

    Given tokens take rows too.
    """
    expected = round(1.5 * tokens * row_type(features).itemsize)
    if features:
        bound = min(MOST_BYTES, max(free // 3, 1 << 28))
    else:
        bound = min(max(MOST_BYTES, 2 * expected), max(free // 3, MOST_BYTES))
    return min(expected, round((1 + REFILL_SHARE) * bound)), bound


class Role(IntEnum):
    """Says who wrote the next token."""

    GIVEN = 0  # the template or a prompt: no distribution is kept, and no loss is taken
    ASKED = 1  # the teacher, as the user
    ANSWER = 2  # the teacher, as itself


def opening_of(samples: list[Sample]) -> int:
    """Counts the tokens of the template that every one of these starts with."""
    tokens: list[Any] = [sample["token"][:-1] for sample in samples]
    return shared_prefix(tokens)


def with_short_openings(samples: list[Sample]) -> list[Sample]:
    """Cuts the middle out of a long system prompt in most samples, since it takes no loss."""
    if (opening := opening_of(samples)) <= USUAL_OPENING or samples[0]["role"][:opening].any():
        return samples
    cut = slice(USUAL_OPENING // 4, opening - USUAL_OPENING // 4)
    return [np.delete(s, cut) if n % _WHOLE_EVERY else s for n, s in enumerate(samples)]


def joined(samples: list[Sample], opening: int, context: int) -> list[Sample]:
    """Joins samples into longer conversations, which fit the context and have one opening each.

    A deep cut that has met only short text falls apart in any longer context. `opening` is that of
    all the text, since a few samples may share a whole prompt.
    """
    sequences = samples[:1]
    for sample in samples[1:]:
        if len(sequences[-1]) + len(sample) - opening > min(context, _LONGEST_JOINED):
            sequences.append(sample)
        else:
            sequences[-1] = np.concatenate([sequences[-1], sample[opening:]])
    return sequences


def first_tokens(samples: list[Sample], tokens: int) -> list[Sample]:
    taken: list[Sample] = []
    for sample in samples:
        if (tokens := tokens - len(sample)) < 0 and taken:
            break
        taken.append(sample)
    return taken


def token_uses(samples: list[Sample], vocab_size: int) -> np.ndarray:
    """Counts how often the teacher would write each token."""
    uses = np.zeros(vocab_size)
    for sample in samples:
        written = np.flatnonzero(sample["role"])
        np.add.at(uses, sample["top"][written], np.exp(sample["logprob"][written], dtype=float))
    return uses


_HELD_OUT_EVERY = 24
_MOST_HELD_OUT = 256


def _answered(samples: list[Sample]) -> list[int]:
    return [i for i, sample in enumerate(samples) if (sample["role"] == Role.ANSWER).any()]


class Cache:
    """`fingerprint` names the teacher, template and data; another one's shards are refused."""

    def __init__(
        self, folder: Path, fingerprint: str, features: int = 0, most_bytes: int | None = None
    ) -> None:
        self.folder = folder
        self._index = folder / "index.json"
        self.row = row_type(features)
        self.has_features = bool(features)
        self._most_bytes = most_bytes or MOST_BYTES
        self._state = {"format": FORMAT, "fingerprint": fingerprint}
        self.shards: list[list[int]] = []  # the lengths of each shard's samples
        self.written = 0  # tokens that have a distribution
        self._stride = _HELD_OUT_EVERY
        self._checks: list[dict[str, int] | None] = []  # of each shard; none before format 3
        if index := self._stored_index():
            if index["fingerprint"] != fingerprint:
                raise DistillError(f"{folder} holds another teacher's text. Use another --out.")
            self.shards = index["shards"]
            self.written = index["written"]
            self._checks = index["seals"]
            # Format 1 derived it from the amount of text, which could not grow.
            with suppress(Damaged):
                self._stride = index["stride"] or max(
                    _HELD_OUT_EVERY, len(_answered(self.samples())) // _MOST_HELD_OUT
                )

    @property
    def room(self) -> int:
        """Says how many more rows fit."""
        return max(self._most_bytes // self.row.itemsize - sum(map(sum, self.shards)), 0)

    @property
    def scripts(self) -> int:
        """Counts the scripts that the teacher has been given. One may leave no sample."""
        last = self._checks[-1] if self._checks else None
        return last["scripts"] if last else sum(map(len, self.shards))

    def append(self, samples: list[Sample], scripts: int | None = None) -> None:
        with atomic(path := self._shard(len(self.shards))) as scratch, scratch.open("wb") as file:
            np.save(file, np.concatenate(samples))
        given = self.scripts + len(samples) if scripts is None else scripts
        self._checks.append({"crc32": checksum(path), "scripts": given})
        self.shards.append([len(sample) for sample in samples])
        self.written += sum(int(np.count_nonzero(sample["role"])) for sample in samples)
        self._save()

    def roll_back(self) -> Path | None:
        """Drops the first damaged shard and all after it, and names that shard."""
        damaged = next((n for n in range(len(self.shards)) if not self._is_sound(n)), None)
        if damaged is None:
            return None
        del self.shards[damaged:], self._checks[damaged:]
        self.written = sum(int(np.count_nonzero(sample["role"])) for sample in self.samples())
        self._save()
        return self._shard(damaged)

    def samples(self) -> list[Sample]:
        return [
            sample
            for number, lengths in enumerate(self.shards)
            for sample in np.split(self._rows(number), np.cumsum(lengths)[:-1])
        ]

    def split(self) -> tuple[list[Sample], list[Sample]]:
        """Gives samples to train on, and samples with answers that are held out."""
        samples = self.samples()
        answered = _answered(samples)
        if len(answered) < 2:
            raise DistillError("the teacher wrote too little. Raise --budget or --tokens.")
        # The stride only doubles, so that more text never holds out what was trained on.
        doublings = (len(answered) // (self._stride * 2 * _MOST_HELD_OUT)).bit_length()
        held = set(answered[:: self._stride << doublings])
        return [s for i, s in enumerate(samples) if i not in held], [
            samples[i] for i in sorted(held)
        ]

    def _shard(self, number: int) -> Path:
        return self.folder / f"{number:05}.npy"

    def _rows(self, number: int) -> np.ndarray:
        with suppress(OSError, ValueError, EOFError):
            rows = np.asarray(np.load(self._shard(number), mmap_mode="r"))
            if rows.shape == (sum(self.shards[number]),):
                return rows
        raise Damaged(
            f"{self._shard(number)} is missing or damaged. Repeat the command to mend it."
        )

    def _is_sound(self, number: int) -> bool:
        with suppress(Damaged, OSError):
            check = self._checks[number]
            return (
                checksum(self._shard(number)) == check["crc32"]
                if check
                else bool(self._rows(number).size)
            )
        return False

    def _stored_index(self) -> dict[str, Any] | None:
        """Without a sound one, the cache is empty."""
        with suppress(FileNotFoundError, Damaged):
            return migrate_cache(check_format(read_json(self._index), FORMAT, self._index))
        return None

    def _save(self) -> None:
        contents = {"written": self.written, "stride": self._stride, "shards": self.shards}
        write_json(self._index, self._state | contents | {"seals": self._checks})
