"""What a case is, and how it is timed and judged."""

import inspect
import logging
import pydoc
import random
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

OURS = "ours"
SCALES = (1, 10)
NOISE = 1.15  # Runs of the same code differ by this much.
ROUNDS = ((7, 2), (3, 15))  # So many are run, unless they have taken so many seconds.


class Cost(NamedTuple):
    seconds: float
    memory: int  # the peak of resident bytes


Caller = Callable[[int], Cost]  # at a scale
Contender = Callable[[], AbstractContextManager[Caller]]


@dataclass(frozen=True)
class Bench:
    small: str
    large: str
    chat: str
    llama_server: str
    llama_cpp_source: Path
    scratch: Path

    def model(self, scale: int) -> str:
        return self.small if scale == 1 else self.large


@dataclass(frozen=True)
class Case:
    name: str
    contenders: Mapping[str, Contender]  # ours, and the peer at each of its settings


def cold(caller: Caller) -> Contender:
    """For a contender that keeps nothing running between its calls."""

    @contextmanager
    def opened() -> Iterator[Caller]:
        yield caller

    return opened


@cache
def _words() -> list[str]:
    words = " ".join(map(inspect.getsource, (pydoc, logging, threading))).split()
    return random.Random(0).sample(words, len(words))


def text(words: int, start: int = 0) -> str:
    """Words of code and comments, shuffled so that ten times as many are ten times the tokens."""
    known = _words()
    return " ".join(known[n % len(known)] for n in range(start, start + words))


def compare(case: Case) -> dict[str, Any]:
    """Gives medians of interleaved rounds. The peer counts at its fastest setting."""
    costs: dict[str, list[Cost]] = defaultdict(list)
    with ExitStack() as stack:
        callers = {name: stack.enter_context(opened()) for name, opened in case.contenders.items()}
        for scale in SCALES:
            rounds: list[list[Cost]] = []
            began = time.monotonic()
            while any(len(rounds) < n and time.monotonic() - began < most for n, most in ROUNDS):
                rounds.append([call(scale) for call in callers.values()])
            for name, cost in zip(callers, np.median(rounds, 0), strict=True):
                costs[name].append(Cost(*cost))
    row: dict[str, Any] = {OURS: _figures(costs.pop(OURS))}
    if costs:
        best = min(costs, key=lambda name: costs[name][-1].seconds)
        row["peer"] = {"setting": best} | _figures(costs[best])
    return row


def _figures(costs: list[Cost]) -> dict[str, Any]:
    small, large = costs
    return {
        "seconds": [round(float(cost.seconds), 5) for cost in costs],
        "MiB": [round(cost.memory / 2**20) for cost in costs],
        "growth in time": round(float(large.seconds / small.seconds), 2),
        "growth in memory": round(float(large.memory / small.memory), 2),
    }


def verdicts(row: dict[str, Any]) -> dict[str, bool]:
    """Attention makes a long text's job grow more than tenfold, as the peer's time shows."""
    ours, peer = row[OURS], row.get("peer")
    job = max(SCALES[-1], peer["growth in time"] if peer else 0)
    met = {
        "time grows no faster than the job": ours["growth in time"] <= NOISE * job,
        "memory grows no faster than the job": ours["growth in memory"] <= SCALES[-1],
    }
    if peer:
        pairs = zip(ours["seconds"], peer["seconds"], strict=True)
        met["no slower than the peer"] = all(own <= NOISE * other for own, other in pairs)
    return met
