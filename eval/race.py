"""Runs every contender on one prompt after another, so that drifting speed hits all alike."""

import time
from collections import deque
from dataclasses import dataclass

import numpy as np

from distill.decode.drafters import Drafter
from distill.decode.sampling import Sampler, one_hot
from distill.decode.speculation import Speculation
from distill.engine.drafting import Drafting
from distill.engine.engine import Engine
from distill.engine.request import Request
from distill.llamacpp import Slot
from distill.util.machine import StealMeter
from distill.util.tokens import shared_prefix

_MOST_STEAL = 0.1
_ATTEMPTS = 3
_ROWS = 64  # of vocabulary-sized distributions, held at once


@dataclass(frozen=True)
class Contender:
    drafter: Drafter
    drafting: Drafting


@dataclass(frozen=True)
class Answer:
    tokens: list[int]  # an end token is the last
    counts: Speculation


def answer(
    target: Slot,
    prompt: list[int],
    max_tokens: int,
    sampler: Sampler,
    drafting: Drafting,
    draft_max: int | None = None,
) -> Answer:
    engine = Engine([target], drafting)
    ends = target.model.end_tokens
    sequence = engine.submit(Request(prompt, sampler, max_tokens, ends, draft_max=draft_max))
    deque(engine.events_of(sequence), 0)
    return Answer(sequence.answer, sequence.counts)


@dataclass(frozen=True)
class Lap:
    """Holds one contender's result on one prompt."""

    answer: Answer
    agreement: np.ndarray  # at each position of plain decoding's answer
    flip: tuple[int, float] | None  # where greedy output left plain's, and the logit gap there


@dataclass(frozen=True)
class Round:
    category: str
    prompt_tokens: int
    prompt_seconds: float
    plain: Answer
    laps: list[Lap]
    steal: float


@dataclass(frozen=True)
class Race:
    target: Slot
    contenders: list[Contender]
    max_tokens: int
    temperature: float
    seed: int
    draft_max: int | None

    def run_round(self, number: int, prompt: list[int], category: str, *, redo: bool) -> Round:
        self.target.rewind(0)
        began = time.perf_counter()
        self.target.feed(prompt[:-1], 0)  # once: every contender starts from this very cache
        prompt_seconds = time.perf_counter() - began
        for _ in range(_ATTEMPTS if redo else 1):
            meter = StealMeter()
            plain, *answers = self._answers(number, prompt)
            if (steal := meter.share()) <= _MOST_STEAL:
                break
        drafters = [contender.drafter for contender in self.contenders]
        agreements = agreement(self.target, drafters, prompt, plain.tokens, self.temperature)
        laps = [
            Lap(made, agreed, self._flip(prompt, plain.tokens, made.tokens))
            for made, agreed in zip(answers, agreements, strict=True)
        ]
        return Round(category, len(prompt), prompt_seconds, plain, laps, steal)

    def _answers(self, number: int, prompt: list[int]) -> list[Answer]:
        draftings = [Drafting(), *(contender.drafting for contender in self.contenders)]
        for contender in self.contenders:  # a redone round must read the prompt again
            contender.drafter.align([], 0)
        answers = {}
        for turn in np.roll(range(len(draftings)), number):  # nobody is always first
            sampler = Sampler(self.temperature, [self.seed, number])
            how = self.max_tokens, sampler, draftings[turn], self.draft_max
            answers[turn] = answer(self.target, prompt, *how)
        return [answers[turn] for turn in range(len(draftings))]

    def _flip(
        self, prompt: list[int], plain: list[int], other: list[int]
    ) -> tuple[int, float] | None:
        if self.temperature or plain == other:
            return None
        at = shared_prefix([plain, other])
        self.target.rewind(len(prompt) - 1)
        logits = self.target.feed(prompt[-1:] + plain[:at])[0]
        return at, abs(float(logits[plain[at]] - logits[other[at]]))


def agreement(
    target: Slot,
    drafters: list[Drafter],
    prompt: list[int],
    answer: list[int],
    temperature: float,
) -> np.ndarray:
    """Gives each drafter's chance of acceptance, sum(min(p, q)), at each position of an answer.

    `target` must hold this prompt, or a part of it.
    """
    sampler = Sampler(temperature, 0)
    chances = []
    target.rewind(len(prompt) - 1)
    for drafter in drafters:
        drafter.align(prompt, 0)
    for start in range(0, len(answer), _ROWS):
        chosen = answer[start : start + _ROWS]
        context = prompt + answer[: start + len(chosen) - 1]
        if sampler.greedy:
            if target.context.taps.layers:  # a head reads them
                target.feed_for_states(context[len(target.tokens) :])
            p = one_hot(np.array(chosen), target.model.vocab_size)
        else:
            p = sampler.probs(target.feed(context[len(target.tokens) :], len(chosen)))
        chances.append(
            [np.minimum(p, d.distributions(context, len(chosen), sampler)).sum(1) for d in drafters]
        )
    return np.concatenate(chances, 1)
