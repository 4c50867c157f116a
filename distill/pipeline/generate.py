"""The first stage has the teacher write text into the cache."""

from distill.export.convert import convert
from distill.formats.quant import Q8_0
from distill.formats.run import Generated
from distill.formats.rundir import RunDir
from distill.generate.generate import fill_cache
from distill.llamacpp import Model
from distill.models.locating import short_name
from distill.models.weights import is_whole
from distill.pipeline.job import Job
from distill.util.budget import Allowance
from distill.util.files import link_or_copy
from distill.util.progress import note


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
    config = job.config
    offloaded = config.placement.gpu_layers
    return fill_cache(
        config.teacher,
        job.tokenizer() if config.teacher_url else Model(job.target, gpu_layers=offloaded),
        job.data.training,
        job.cache(),
        allowance,
        placement=config.placement,
        seed=job.eval_config.seed,
        layers=job.candidate.captured_layers,
        url=config.teacher_url,
        thinking=job.eval_config.thinking,
    )


def mend_cache(job: Job, run: RunDir) -> None:
    """Text that was lost is written again, at no cost to the budget."""
    cache = job.cache()
    if damaged := cache.roll_back():
        note(f"{damaged} is damaged, so the teacher writes again from there.")
    if (done := run.state.stages.generate) and cache.written < done.tokens:
        with run.off_the_clock():
            done.tokens = generate(job, Allowance(tokens=job.config.tokens or done.tokens)).tokens
        run.save()
