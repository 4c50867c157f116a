"""Runs every contender on one prompt after another, so that drifting speed hits all alike."""

import time
from dataclasses import dataclass

import numpy as np

from distill.eval.decoder import Answer, decode
from distill.eval.drafters import Drafter
from distill.eval.sampling import Sampler, one_hot
from distill.llamacpp import Context
from distill.machine import StealMeter
from distill.vocab import shared_prefix

_MOST_STEAL = 0.1
_ATTEMPTS = 3
_ROWS = 64  # of vocabulary-sized distributions, held at once


@dataclass(frozen=True)
class Contender:
    name: str
    drafter: Drafter
    length: int


@dataclass(frozen=True)
class Lap:
    """One contender on one prompt."""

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
    target: Context
    contenders: list[Contender]
    max_tokens: int
    temperature: float
    seed: int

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
            Lap(answer, agreed, self._flip(prompt, plain.tokens, answer.tokens))
            for answer, agreed in zip(answers, agreements, strict=True)
        ]
        return Round(category, len(prompt), prompt_seconds, plain, laps, steal)

    def _answers(self, number: int, prompt: list[int]) -> list[Answer]:
        setups = [(None, 0), *((c.drafter, c.length) for c in self.contenders)]
        answers = {}
        for turn in np.roll(range(len(setups)), number):  # nobody is always first
            sampler = Sampler(self.temperature, [self.seed, number])
            steps = decode(self.target, prompt, self.max_tokens, sampler, *setups[turn])
            answers[turn] = Answer.timed(steps)
        return [answers[turn] for turn in range(len(setups))]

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
    target: Context,
    drafters: list[Drafter],
    prompt: list[int],
    answer: list[int],
    temperature: float,
) -> np.ndarray:
    """[drafters, positions]: the chance of acceptance, sum(min(p, q)), along the target's answer.

    `target` and the drafters must hold this prompt, or a part of it.
    """
    sampler, chances = Sampler(temperature, 0), []
    target.rewind(len(prompt) - 1)
    for drafter in drafters:
        drafter.rewind(len(prompt) - 1)
    for start in range(0, len(answer), _ROWS):
        chosen = answer[start : start + _ROWS]
        context = prompt + answer[: start + len(chosen) - 1]
        if sampler.greedy:
            p = one_hot(np.array(chosen), target.model.vocab_size)
        else:
            p = sampler.probs(target.feed(context[len(target.tokens[0]) :], len(chosen)))
        chances.append(
            [np.minimum(p, d.forecast(context, len(chosen), sampler)).sum(1) for d in drafters]
        )
    return np.concatenate(chances, 1)
