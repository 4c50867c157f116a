"""The first stage fills the cache with text."""

from dataclasses import replace
from functools import cache as once
from itertools import islice

from distill.data.corpus import passages
from distill.export.convert import convert
from distill.formats.cache import Cache
from distill.formats.quant import Q8_0
from distill.formats.run import Generated
from distill.formats.rundir import RunDir
from distill.generate import capacity, scoring
from distill.generate.endpoint import Endpoint
from distill.generate.generate import fill_cache
from distill.generate.given import corpus_samples, store
from distill.generate.reading import Teacher
from distill.generate.recorded import copy_recorded
from distill.models.locating import short_name
from distill.models.weights import is_whole
from distill.pipeline import borrowing
from distill.pipeline.job import Job
from distill.pipeline.reusing import reuse_runs
from distill.pipeline.text import text_of
from distill.planner.own_text import manner_of
from distill.templates.template import Template
from distill.util.budget import Allowance
from distill.util.files import link_or_copy, remove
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


def generate(job: Job, allowance: Allowance) -> Generated:
    """Earlier text comes first, and then the corpus's share. The teacher writes the rest."""
    text = text_of(job)
    cache = text.cache
    reuse_runs(job, cache, text.teacher, allowance)
    if job.data.recordings:
        reader = once(text.teacher.reader)
        rescore = (lambda sample: reader().scored(sample)) if job.rescores_recordings else None
        context = job.tokenizer().trained_context
        copy_recorded(job.data.recorded(), cache, allowance, context, rescore)
        reader.cache_clear()
    if job.data.runs and not allowance.tokens:  # The time that is saved goes to training.
        allowance.most_tokens = job.plan.teacher_tokens
    before = cache.written
    engine = "a recording" if job.data.recordings else "an earlier run"
    if job.sources.text:
        engine = _score_corpus(job, cache, text.teacher, allowance)
    rate = (cache.written - before or cache.written) / max(allowance.elapsed, 1e-3)
    result = Generated(engine=engine, tokens=cache.written, tokens_per_second=rate)
    if not _is_enough(job, cache, allowance):
        result = _write(job, cache, text.teacher, allowance)
    given = {"recorded_tokens": "recording", "reused_tokens": "run", "corpus_tokens": "corpus"}
    given["writer_tokens"] = borrowing.SOURCE
    counts = {name: cache.written_by(source) for name, source in given.items()}
    return result.model_copy(update={name: count for name, count in counts.items() if count})


def mend_cache(job: Job, run: RunDir) -> None:
    """Text that was lost is written again, at no cost to the budget."""
    cache = job.cache()
    if damaged := cache.roll_back():
        note(f"{damaged} is damaged, so the teacher writes again from there.")
    for part in sorted(run.folder.glob(".refill-[0-9]*")):  # An older release kept it apart.
        text = Cache(part, job.cache_key)
        text.roll_back()
        cache.adopt(text, range(len(text.shards)), "teacher")
        remove(part)
    is_needed = damaged or not (cache.shards and run.state.stages.train)
    if (done := run.state.stages.generate) and cache.written < done.tokens and is_needed:
        with run.off_the_clock():
            done.tokens = generate(job, Allowance(tokens=job.config.tokens or done.tokens)).tokens
        run.save()


def _write(job: Job, cache: Cache, teacher: Teacher, allowance: Allowance) -> Generated:
    config = job.config
    if job.plan.writer:
        before, began = cache.written, allowance.elapsed
        engine = borrowing.score_writers_text(job, cache, teacher, allowance)
        rate = (cache.written - before) / (allowance.elapsed - began)
        return Generated(engine=engine, tokens=cache.written, tokens_per_second=rate)
    manner = manner_of(config, job.data)
    room = capacity.FEWEST_ON_GPU * capacity.CONVERSATION
    target = job.tokenizer() if config.teacher_url else config.placement.load(job.target, room)
    return fill_cache(
        config.teacher,
        target,
        job.data.training,
        cache,
        allowance,
        placement=config.placement,
        seed=job.eval_config.seed + cache.written_by("run"),  # That run's seed may be the same.
        layers=() if config.teacher_url else job.candidate.captured_layers,
        server=config.server,
        template=Template(target, job.eval_config.thinking),
        manner=manner,
        brief=job.brief_answer,
    )


def _score_corpus(job: Job, cache: Cache, teacher: Teacher, allowance: Allowance) -> str:
    """Spends the corpus's weight of the allowance, and says what scored it."""
    assert job.sources.text
    weight = job.config.text_weight
    share = replace(allowance, seconds=weight * allowance.seconds, most_tokens=None)
    if allowance.tokens:
        lacking = round(weight * allowance.tokens) - cache.written_by("corpus")
        share.tokens = min(cache.written + lacking, allowance.tokens)
    elif cache.written_by("teacher") and cache.written_by("corpus") >= weight * cache.written:
        share.seconds = 0
    unread = islice(passages(job.sources.text), cache.passages, None)
    tokenizer = job.tokenizer()
    server = job.config.server
    opened = (
        scoring.on_server(Endpoint(server, tokenizer))
        if server
        else scoring.on_this_machine(teacher)
    )
    with opened as scorer:
        groups = (corpus_samples(passage, tokenizer) for passage in unread)
        store(scorer.groups(groups), cache, share, "corpus")
    return scorer.name


def _is_enough(job: Job, cache: Cache, allowance: Allowance) -> bool:
    """Text on the teacher's own prompts would only dilute a recording of some size."""
    if cache.written > cache.written_by("teacher") and allowance.used(cache.written) >= 1:
        return True
    if job.config.tokens or len(job.data.training) or not job.data.recordings:
        return False
    return cache.written_by("recording") >= _ENOUGH * job.plan.teacher_tokens
