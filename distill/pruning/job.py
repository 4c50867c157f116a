"""A job is what `distill prune` was asked for, with the folder that it works in."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from distill.data.split import Data
from distill.formats.pruning import Score
from distill.formats.run import TrainSettings
from distill.formats.samples import Role, Sample, first_tokens
from distill.llamacpp import Model, Placement
from distill.pruning.dropping import Dropped
from distill.pruning.texts import Texts, as_sample, own_passages, split_corpus
from distill.util.files import digest, remove
from distill.util.locking import LOCK, locked, remove_partials
from distill.util.privacy import private_folder
from distill.util.progress import note

_POOR = 1.5  # times the teacher's perplexity


class Size(NamedTuple):
    most: int
    in_bytes: bool  # or else in parameters


@dataclass(frozen=True)
class PruneJob:
    name: str  # of the teacher, as it was given
    dropped: Dropped | None
    experts: int | None
    size: Size | None  # A cut of this size is chosen among layers and experts.
    repair: bool
    compare: bool
    data: Data
    text: Path | None
    corpus: list[str]  # of that text
    tokens: int
    budget: float | None
    placement: Placement
    seed: int
    train: TrainSettings
    trackers: tuple[str, ...]
    began: float = field(default_factory=time.monotonic)

    def texts(self, tokenizer: Model) -> Texts:
        return split_corpus(self.corpus, tokenizer) if self.text else own_passages(tokenizer)

    def split(self, texts: Texts, samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
        """Gives the samples to fit on and to choose on. Chat has a say in the choice too."""
        if self.text or len(samples) < 2 or not (samples[0]["role"] == Role.ANSWER).any():
            return samples, texts.choosing
        return samples[1:], [*texts.choosing, samples[0][:256]]

    def corpus_samples(self, texts: Texts, tokenizer: Model) -> list[Sample]:
        pieces = texts.rest[: self.tokens // 64 + 1]
        return first_tokens([as_sample(piece, tokenizer) for piece in pieces], self.tokens)

    @property
    def is_private(self) -> bool:
        """A model that has learnt from the user's text can give some of it back."""
        return bool(self.text or self.data.training or self.data.recordings)

    @property
    def text_key(self) -> str:
        return digest(self.data.fingerprint, self.corpus, self.seed)


@contextmanager
def workspace(out: Path) -> Iterator[Path]:
    """Yields a folder that outlives an interruption, and goes when the work is done."""
    out = out.resolve()
    folder = private_folder(out.with_name(f".{out.name}.pruning"))  # It holds the user's text.
    spent = False  # A folder that another command holds must stay.
    try:
        with locked(folder, f"another command is making {out}. Wait, or choose another --out."):
            try:
                if _has_work(folder):
                    note(f"Going on from {folder}, as far as it suits these options.")
                yield folder
                spent = True
            finally:
                remove_partials(folder)
                spent = spent or not _has_work(folder)
    finally:
        if spent:
            remove(folder)


def warnings_for(teacher: Score, student: Score, way_out: str) -> list[str]:
    if student.perplexity < _POOR * teacher.perplexity and student.agreement > 0.5:
        return []
    ratio = student.perplexity / teacher.perplexity
    return [
        f"This cut is much worse than its teacher: it has {ratio:.1f} times the perplexity, "
        f"and agrees on {student.agreement:.0%} of the tokens. {way_out}"
    ]


def _has_work(folder: Path) -> bool:
    return any(path.is_file() and path.name != LOCK for path in folder.rglob("*"))
