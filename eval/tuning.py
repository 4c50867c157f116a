"""Chooses a draft length from costs timed here, on a prompt that is not among the measured."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from distill.cost import Costs
from distill.eval.decoder import Answer, decode
from distill.eval.drafters import Drafter
from distill.eval.sampling import Sampler
from distill.llamacpp import Context

WARM_UP = (
    "Here is a packing list: a warm coat, two pairs of socks, a torch, a map of the coast. "
    "Write it out again as a list, and say why each thing is useful."
)
_LONGEST = 7
_TRIAL_TOKENS = 40


def verify_costs(target: Context, prompt: list[int]) -> tuple[float, list[float]]:
    """The seconds of a plain step, and the cost of each batch size in such steps."""
    target.rewind(0)
    target.feed(prompt, 0)

    def verify(drafted: int) -> None:
        target.feed(prompt[-1:] * (drafted + 1), drafted + 1)
        target.rewind(len(prompt))

    lengths = range(min(_LONGEST + 1, target.size - len(prompt)))
    seconds = np.min([[_seconds(partial(verify, k)) for k in lengths] for _ in range(3)], 0)
    return float(seconds[0]), (seconds / seconds[0]).tolist()


def best_length(
    target: Context,
    prompt: list[int],
    drafter: Drafter,
    sampler: Sampler,
    step: float,
    verify: list[float],
) -> int:
    trial = Answer.timed(decode(target, prompt, _TRIAL_TOKENS, sampler, drafter, 1))
    accepted, drafted = (sum(getattr(s, n) for s in trial.steps) for n in ("accepted", "drafted"))
    drafter.rewind(len(prompt))
    propose = partial(drafter.propose, prompt, 2, sampler)
    cost = min(_seconds(propose) for _ in range(3)) / 2 / step
    return Costs(verify, cost).best_length((accepted + 1) / (drafted + 2))


def _seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began
