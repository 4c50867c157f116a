"""Takes over the text of earlier runs, which `--data` names."""

from pathlib import Path

from distill.export.tokenizer import vocabulary_of
from distill.formats.cache import Cache
from distill.formats.run import WHOLE_HASHES
from distill.formats.rundir import DRAFT, run_text, stored_run
from distill.generate import scoring
from distill.generate.given import store
from distill.generate.reading import Teacher
from distill.models.fingerprint import sampled_fingerprint
from distill.pipeline.job import Job
from distill.util.budget import Allowance
from distill.util.errors import DistillError
from distill.util.files import digest
from distill.util.privacy import is_private
from distill.util.progress import note


def require_reusable(job: Job) -> None:
    for folder in job.data.runs:
        text = run_text(folder)
        if not (_is_teachers(job, folder) or _vocabulary(folder, text) == job.vocabulary):
            raise DistillError(
                f"{folder} has the text of another teacher, whose vocabulary is not known to be "
                "this one's. Give that run's --teacher, or leave it out of --data."
            )


def reuse_runs(job: Job, cache: Cache, teacher: Teacher, allowance: Allowance) -> None:
    """A resumed run goes on after the samples that it has taken already."""
    for number, folder in enumerate(job.data.runs):
        source = f"run {number}"
        taken = sum(len(shard.lengths) for shard in cache.shards if shard.source == source)
        other = run_text(folder)
        samples = other.samples()
        if taken >= len(samples) or (cache.shards and allowance.used(cache.written) >= 1):
            continue
        if other.damaged() is not None:
            raise DistillError(f"the text in {folder} is damaged. Repeat its command to mend it.")
        if _is_teachers(job, folder):
            # Closing a link to others would close that run's own file.
            if is_private(folder) or not job.sources.are_private:
                taken = _link(cache, other, source, taken, allowance)
            store(([sample] for sample in samples[taken:]), cache, allowance, source)
        else:
            note(f"{folder} has another teacher, so this one reads its text and scores it anew.")
            with scoring.on_this_machine(teacher) as scorer:
                groups = scorer.groups([sample] for sample in samples[taken:])
                store(groups, cache, allowance, source)
        if _is_teachers(job, folder) and all(shard.source == source for shard in cache.shards):
            cache.copy_states(other)


def _is_teachers(job: Job, folder: Path) -> bool:
    """Says whether that run's teacher, or its GGUF, is this one's."""
    state = stored_run(folder)
    assert state
    was = state.fingerprints
    theirs = {was.teacher, was.target, state.own_inputs.get("target.gguf")} - {None}
    if theirs & {job.fingerprints.teacher, job.fingerprints.target}:
        return True
    return state.format < WHOLE_HASHES and sampled_fingerprint(job.config.teacher.path) in theirs


def _vocabulary(folder: Path, text: Cache) -> str | None:
    """Before format 4, only its GGUFs tell."""
    file = next(filter(Path.exists, (folder / "target.gguf", folder / DRAFT)), None)
    return text.vocabulary or (digest(vocabulary_of(file).tokens) if file else None)


def _link(cache: Cache, other: Cache, source: str, taken: int, allowance: Allowance) -> int:
    """Takes the whole shards that are wanted, and counts the samples that it then has."""
    numbers, first, total = [], 0, cache.written
    for number, shard in enumerate(other.shards):
        if first == taken and (
            allowance.tokens is None or total + shard.written <= allowance.tokens
        ):
            numbers.append(number)
            taken, total = taken + len(shard.lengths), total + shard.written
        first += len(shard.lengths)
    cache.adopt(other, numbers, source)
    return taken
