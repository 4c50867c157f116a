"""A small model writes the text and the teacher scores it, where that is much quicker."""

from dataclasses import replace

from distill.export.cached import as_gguf
from distill.formats.cache import Cache
from distill.generate import scoring
from distill.generate.generate import fill_cache
from distill.generate.given import store
from distill.generate.reading import Teacher
from distill.models.weights import open_model
from distill.pipeline.job import Job
from distill.planner.own_text import manner_of
from distill.templates.template import Template
from distill.util.budget import Allowance
from distill.util.files import remove

SOURCE = "writer"
_UNSCORED = "unscored"
_WRITING_SHARE = 0.5  # of the time at most, in case the plan has misjudged the writer


def score_writers_text(job: Job, cache: Cache, teacher: Teacher, allowance: Allowance) -> str:
    """Says what scored it. The text waits in a cache of its own, so that either half resumes."""
    config = job.config
    assert job.plan.writer
    writer = open_model(job.plan.writer)
    # Its name says how much the cache had before it.
    begun = (cache.folder / _UNSCORED).glob("[0-9]*")
    folder = next(begun, cache.folder / _UNSCORED / f"{len(cache.shards)}-{cache.written}")
    shards, tokens = map(int, folder.name.split("-"))
    unscored = Cache(folder, job.cache_key)
    if unscored.roll_back() or len(cache.shards) <= shards:
        lacking = max((allowance.tokens or job.plan.teacher_tokens) - tokens, 1)
        share = Allowance(_WRITING_SHARE * (allowance.seconds - allowance.elapsed), lacking)
        writer.fetch()
        fill_cache(
            writer,
            config.placement.load(as_gguf(writer.name)),
            job.data.training,
            unscored,
            share if allowance.tokens else replace(share, tokens=None, most_tokens=lacking),
            placement=config.placement,
            seed=job.eval_config.seed + tokens,  # A later round must not repeat the first.
            template=Template(job.tokenizer(), job.eval_config.thinking),
            manner=manner_of(config, job.data),
            brief=job.brief_answer,
        )
    taken = sum(len(shard.lengths) for shard in cache.shards[shards:])
    with scoring.on_this_machine(teacher) as scorer:
        groups = ([sample] for sample in unscored.samples()[taken:])
        store(scorer.groups(groups), cache, allowance, SOURCE)
    remove(folder.parent)
    return f"{scorer.name}, scoring what {writer.name} wrote"
