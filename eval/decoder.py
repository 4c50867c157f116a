"""The decoding loop: draft, verify in one batch, roll back."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from distill.eval.drafters import Drafter
from distill.eval.sampling import Proposal, Sampler
from distill.llamacpp import Context
from distill.vocab import shared_prefix


@dataclass(frozen=True)
class Step:
    """One pass of the target."""

    tokens: list[int]
    drafted: int
    accepted: int


def decode(
    target: Context,
    prompt: list[int],
    max_tokens: int,
    sampler: Sampler,
    drafter: Drafter | None = None,
    length: int = 0,
) -> Iterator[Step]:
    """The first step reads the prompt and gives one token. An end token is the last one given.

    Whatever part of the prompt `target` already holds is not read again.
    """
    context, end = list(prompt), min(len(prompt) + max_tokens, target.size + 1)
    held = target.tokens[0]
    target.rewind(shared_prefix([held, prompt[:-1]]))
    if drafter:
        drafter.rewind(0)
        drafter.read(prompt)
    while len(context) < end:
        limit = min(length, end - len(context) - 1) if len(context) > len(prompt) else 0
        proposal = drafter.propose(context, limit, sampler) if drafter and limit else Proposal()
        logits = target.feed(context[len(held) :] + proposal.tokens, len(proposal.tokens) + 1)
        tokens = sampler.verify(proposal, logits)
        accepted = len(tokens) - 1
        target.rewind(len(context) + accepted)
        if drafter:
            drafter.rewind(len(context) + accepted)
        stop = next((i + 1 for i, t in enumerate(tokens) if t in target.model.end_tokens), None)
        context += tokens[:stop]
        yield Step(tokens[:stop], len(proposal.tokens), min(accepted, stop or accepted))
        if stop:
            return


@dataclass(frozen=True)
class Answer:
    first: Step
    steps: list[Step]  # after the first token
    prompt_seconds: float  # until the first token
    seconds: float  # after it

    @classmethod
    def timed(cls, steps: Iterator[Step]) -> "Answer":
        began = time.perf_counter()
        first = next(steps)
        started = time.perf_counter()
        return cls(first, list(steps), started - began, time.perf_counter() - started)

    @property
    def tokens(self) -> list[int]:
        return [token for step in (self.first, *self.steps) for token in step.tokens]
