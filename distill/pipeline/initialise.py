"""The second stage has the method make the draft's first weights, in `untrained/`."""

from distill.compute.device import open_device
from distill.export.student import write_student
from distill.export.tokenizer import tokenizer_of
from distill.formats.run import Initialised
from distill.methods.method import Materials
from distill.pipeline.job import Job
from distill.pipeline.text import text_of


def initialise(job: Job) -> Initialised:
    text = text_of(job)
    cache = text.cache
    materials = Materials(
        teacher=job.config.teacher,
        target=job.tokenizer(),
        samples=cache.split()[0],
        with_states=text.split()[0],
        written_tokens=cache.written,
        device=open_device(job.config.placement),
        scratch=job.config.folder,
        seed=job.eval_config.seed,
    )
    made = job.candidate.method.initialise(job.candidate, materials)
    source = job.candidate.source.path if made.result.own_vocabulary else None
    write_student(
        job.config.folder / "untrained",
        job.candidate.family,
        made.shape,
        made.read,
        tokenizer_of(source) if source else materials.target,
        source or job.tokenizer_source,
        made.draft_ids,
        sources=[job.candidate.source.path, job.config.teacher.path, job.tokenizer_source],
    )
    return made.result
