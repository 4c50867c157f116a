"""A checkpoint is chosen on the target's answers to the audition's prompts.

Held-out text has the same source as the training text, so it rewards learning that source's ways.
"""

from math import inf

import numpy as np

from distill.compute.device import release_memory
from distill.eval.audition import more_answers
from distill.formats.cache import Cache
from distill.formats.run import RunState
from distill.formats.states import StateFile
from distill.pipeline.job import Job
from distill.planner.own_text import to_choose_on

AUDITION = "audition"  # a folder in the run's, until training ends

_SHARE = 0.04  # of the text's tokens, and at most of training's time
_TOKENS = 512, 8192


def audition_for(job: Job, state: RunState, seconds: float) -> Cache | None:
    """Gives None where the held-out text judges. Training has so many `seconds`."""
    assert state.stages.generate
    config = job.config
    folder = config.folder / AUDITION
    features = job.candidate.features
    states = StateFile(folder, job.cache_key, features, 1 << 30) if features else None
    cache = Cache(folder, job.cache_key, states)
    cache.roll_back()
    prompts = [] if cache.shards else to_choose_on(config, job.data)
    is_users = job.sources.data and job.sources.are_private  # Ours would be beside the point.
    if not cache.shards and config.loads_target and (prompts or not is_users):
        tokens = int(np.clip(_SHARE * state.stages.generate.tokens, *_TOKENS))
        limit = inf if config.tokens else _SHARE * seconds
        placement = config.placement
        target = placement.load(job.target)
        how = placement.threads, config.thinking
        if answers := more_answers(target, *how, tokens, limit, prompts):
            cache.append(answers)
        del target
        release_memory()
    return cache if cache.shards else None
