"""Opens an engine as the server does, and runs requests on it."""

import numpy as np

from distill.commands.opening import EngineConfig, open_engine
from distill.decode.sampling import Sampler
from distill.engine.events import End
from distill.engine.request import Request
from distill.llamacpp import place


def opened(target, draft=None, *, gpu_layers=0, part=None, **config):
    placement = place("auto", 1, gpu_layers, gpu_layers)
    engine = open_engine(target, draft, placement, None, EngineConfig(**config))
    engine._part = part or engine._part
    return engine


def text(seed, length):
    return np.random.default_rng(seed).integers(5, 512, length).tolist()


def greedy(prompt, length, **fields):
    return Request(prompt, Sampler(0, 0), length, **{"scope": "a"} | fields)


def run(engine, *requests):
    """Gives their sequences, once all have ended."""
    sequences = list(map(engine.submit, requests))
    while not engine.is_idle:
        for _, event in engine.step():
            assert not (isinstance(event, End) and event.error), repr(event.error)
    return sequences


def assert_greedy(judge, prompt, answer):
    """`judge` is a slot that reads the whole text at once."""
    judge.rewind(0)
    logits = judge.feed([*prompt, *answer[:-1]], len(answer))
    assert (logits.max(1) - logits[np.arange(len(answer)), answer]).max() < 0.02
