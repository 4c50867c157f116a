"""Writes and reads the teacher's text, for the stages that need it."""

from pathlib import Path

from distill.export.tokenizer import tokenizer_of
from distill.formats.cache import Cache, Sample, with_short_openings
from distill.formats.run import Generated
from distill.generate import capacity
from distill.generate.endpoint import Server
from distill.generate.generate import fill_cache
from distill.llamacpp import Model
from distill.methods.align.donor.own_tokens import OwnTokens
from distill.pipeline.job import Job
from distill.util.budget import Allowance
from distill.util.errors import DistillError


def write_text(job: Job, cache: Cache, allowance: Allowance, skipped: int = 0) -> Generated:
    config = job.config
    url = config.teacher_url
    return fill_cache(
        config.teacher,
        job.tokenizer() if url else load_target(job),
        job.data.training,
        cache,
        allowance,
        placement=config.placement,
        seed=job.eval_config.seed,
        layers=job.candidate.captured_layers,
        server=Server(url, config.teacher.name, config.teacher_model) if url else None,
        thinking=job.eval_config.thinking,
        skipped=skipped,
    )


def load_target(job: Job) -> Model:
    return job.config.placement.load(job.target, capacity.FEWEST_ON_GPU * capacity.CONVERSATION)


def student_text(
    cache: Cache, own_tokens: tuple[Path, Path] | None, context: int, part: Cache | None = None
) -> tuple[list[Sample], list[Sample]]:
    """Gives samples to train on and held-out ones, as the student reads them."""
    samples, held_out = cache.split()
    samples = part.samples() if part else samples
    if not cache.has_features:  # Those would be too large to copy.
        samples = with_short_openings(samples)
    if own_tokens:
        translate = OwnTokens(*map(tokenizer_of, own_tokens))
        samples, held_out = (list(map(translate, own)) for own in (samples, held_out))
    return _within(samples, context), _within(held_out, context)


def _within(samples: list[Sample], context: int) -> list[Sample]:
    """A student's context may be shorter than the teacher's."""
    kept = [sample[:context] for sample in samples if sample["role"][:context].any()]
    if not kept:
        raise DistillError(
            f"the prompts leave no room for an answer in the student's context of {context} "
            "tokens. Shorten them, or give another --student."
        )
    return kept
