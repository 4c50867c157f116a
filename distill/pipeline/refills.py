"""Where the text outgrows the cache, writing and training take turns, in bounded disk.

The cache keeps the first part, with the held-out text. Each later part is deleted once it has been
trained on, and all parts share one schedule of learning rates.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from distill.compute.device import release_memory
from distill.formats.cache import REFILL_SHARE, Cache
from distill.formats.run import Refills
from distill.formats.rundir import RunDir
from distill.pipeline.job import Job
from distill.pipeline.text import write_text
from distill.util.budget import Allowance
from distill.util.errors import DistillError
from distill.util.files import remove
from distill.util.progress import note
from distill.util.units import show_count

_FOLDER = ".refill"


@dataclass(frozen=True)
class Part:
    text: Cache | None  # The first part is the cache itself.
    until: float  # Training on it ends at this share of the schedule.
    rows: float  # The whole schedule should cover so many.
    writing_seconds: float = 0  # The parts after it should take this long to write.


def parts(job: Job, run: RunDir) -> Iterator[Part]:
    """Asking for the next part gives up the one before."""
    generated = run.state.stages.generate
    assert generated
    rows = sum(map(len, job.cache().split()[0]))
    if not (refills := generated.refills):
        yield Part(None, 1, rows)
        return
    while True:
        text, filled = _refill(job, refills) if refills.parts else (job.cache(), True)
        rows = sum(map(sum, text.shards)) if refills.parts else rows
        written = refills.tokens + text.written
        until = min(written / refills.wanted, 1) if filled else 1
        left = (1 - until) * refills.wanted / generated.tokens_per_second
        generated.later_tokens = refills.earlier + written - generated.tokens
        generated.scripts = refills.scripts + (text.scripts if refills.parts else 0)
        yield Part(text if refills.parts else None, until, (refills.rows + rows) / until, left)
        refills.scripts = generated.scripts
        refills.tokens = written
        refills.rows += rows
        refills.parts += 1
        run.save()


def start_again(run: RunDir) -> None:
    """Training that is lost goes back to the first part. The later ones are written anew."""
    if (generated := run.state.stages.generate) and (refills := generated.refills):
        refills.parts = refills.tokens = refills.rows = 0
        remove_refills(run.folder)


def remove_refills(run: Path) -> None:
    for folder in run.glob(f"{_FOLDER}-[0-9]*"):
        remove(folder)


def _refill(job: Job, refills: Refills) -> tuple[Cache, bool]:
    """Gives the part that is next, and says whether it ended for lack of room."""
    remove(job.config.folder / f"{_FOLDER}-{refills.parts - 1}")
    text = job.cache(f"{_FOLDER}-{refills.parts}", share=REFILL_SHARE)
    text.roll_back()
    note(f"{show_count(refills.tokens)} of {show_count(refills.wanted)} tokens are trained on.")
    left = Allowance(tokens=refills.wanted - refills.tokens)
    release_memory()
    filled = write_text(job, text, left, refills.scripts).filled
    release_memory()
    if not text.written:
        raise DistillError("the disk has no room for more of the teacher's text. Free some.")
    return text, filled
