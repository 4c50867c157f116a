"""The first stage has the teacher write text into the cache."""

from collections.abc import Sequence

from distill.export.convert import convert
from distill.formats.cache import Cache
from distill.formats.quant import Q8_0
from distill.formats.record import Json
from distill.formats.run import EarlierRound, Generated, Refills
from distill.formats.rundir import RunDir
from distill.generate.recorded import copy_recorded
from distill.models.locating import short_name
from distill.models.weights import is_whole
from distill.pipeline.job import Job
from distill.pipeline.text import load_target, write_text
from distill.util.budget import Allowance
from distill.util.files import link_or_copy
from distill.util.progress import note

_ENOUGH = 0.1  # of the tokens that the teacher would have written


def convert_target(job: Job) -> None:
    teacher = job.config.teacher
    if not job.config.converts or is_whole(job.target):
        return
    if (converted := job.config.runnable) and is_whole(converted):
        link_or_copy(converted, job.target)
    else:
        note(f"Converting {teacher.name} to Q8_0, into {job.target}")
        convert(teacher.path, job.target, Q8_0, name=short_name(teacher.name))


def generate(job: Job, allowance: Allowance, earlier: Sequence[EarlierRound] = ()) -> Generated:
    cache = job.cache()
    before = max(earlier[-1].teacher_tokens - cache.written, 0) if earlier else 0
    recorded: Json = {}
    if job.data.recordings:
        copied = _copy_recorded(job, cache, allowance)
        recorded = {"recorded_tokens": copied.recorded_tokens}
        if _is_enough(job, copied.recorded_tokens):
            return copied
    result = write_text(job, cache, allowance).model_copy(update=recorded)
    if result.filled:
        unspent = max(allowance.seconds - allowance.elapsed, 0) * result.tokens_per_second
        wanted = allowance.tokens - before if allowance.tokens else cache.written + round(unspent)
        scripts = max([cache.scripts, *(done.scripts for done in earlier)])
        result.refills = Refills(wanted=wanted, earlier=before, scripts=scripts)
        note("The cache is full, so the rest is written in parts, in turn with training.")
    return result


def mend_cache(job: Job, run: RunDir) -> None:
    """Text that was lost is written again, at no cost to the budget."""
    cache = job.cache()
    if damaged := cache.roll_back():
        note(f"{damaged} is damaged, so the teacher writes again from there.")
    if (done := run.state.stages.generate) and cache.written < done.tokens:
        with run.off_the_clock():
            done.tokens = generate(job, Allowance(tokens=job.config.tokens or done.tokens)).tokens
        run.save()


def _copy_recorded(job: Job, cache: Cache, allowance: Allowance) -> Generated:
    layers = job.candidate.captured_layers
    rescore = job.rescores_recordings
    target = load_target(job) if layers or rescore else job.tokenizer()
    threads = job.config.placement.threads
    tokens = copy_recorded(
        job.data.recorded(), cache, allowance, target, layers, threads, rescore=rescore
    )
    return Generated(
        engine="a recording",
        tokens=cache.written,
        tokens_per_second=tokens / max(allowance.elapsed, 1e-3),
        recorded_tokens=tokens,
    )


def _is_enough(job: Job, recorded: int) -> bool:
    """Text on the teacher's own prompts would only dilute a recording of some size."""
    if job.config.tokens:
        return recorded >= job.config.tokens
    return not len(job.data.training) and recorded >= _ENOUGH * job.plan.teacher_tokens
