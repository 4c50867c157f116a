"""A job is what `distill prune` was asked for, with the folder that it works in."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from distill.data.split import Data
from distill.formats.pruning import Score
from distill.llamacpp import Model, Placement
from distill.methods.prune.dropping import Dropped
from distill.methods.prune.texts import Texts, own_passages, split_corpus
from distill.util.errors import DistillError
from distill.util.files import digest, remove
from distill.util.progress import note

_POOR = 1.5  # times the teacher's perplexity


@dataclass(frozen=True)
class PruneJob:
    dropped: Dropped | None
    repair: bool
    data: Data
    text: Path | None
    corpus: list[str]  # of that text
    tokens: int
    budget: float | None
    placement: Placement
    seed: int
    began: float = field(default_factory=time.monotonic)

    def texts(self, tokenizer: Model) -> Texts:
        return split_corpus(self.corpus, tokenizer) if self.text else own_passages(tokenizer)

    @property
    def text_key(self) -> str:
        return digest(self.data.fingerprint, self.corpus, self.seed)


@contextmanager
def workspace(out: Path) -> Iterator[Path]:
    """Yields a folder that outlives an interruption, and goes when the work is done."""
    out = out.resolve()
    folder = out.with_name(f".{out.name}.pruning")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise DistillError(
            f"another command is making {out}. Wait, or choose another --out."
        ) from None
    done = False
    try:
        _remove_partials(folder)
        if _has_work(folder):
            note(f"Going on from {folder}, as far as it suits these options.")
        yield folder
        done = True
    finally:
        _remove_partials(folder)
        lock.release()
        if done or not _has_work(folder):
            remove(folder)


def warnings_for(teacher: Score, student: Score, way_out: str) -> list[str]:
    if student.perplexity < _POOR * teacher.perplexity and student.agreement > 0.5:
        return []
    ratio = student.perplexity / teacher.perplexity
    return [
        f"This cut is much worse than its teacher: it has {ratio:.1f} times the perplexity, "
        f"and agrees on {student.agreement:.0%} of the tokens. {way_out}"
    ]


def _remove_partials(folder: Path) -> None:
    for leftover in list(folder.rglob(".*.partial")):
        remove(leftover)


def _has_work(folder: Path) -> bool:
    return any(path.is_file() and path.name != ".lock" for path in folder.rglob("*"))
