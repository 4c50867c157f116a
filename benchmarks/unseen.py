"""Scores models on text that no cut has seen, through llama.cpp."""

import argparse
import inspect
import tarfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from distill.data.prompts import Prompt
from distill.export.cached import as_gguf
from distill.llamacpp import Model, feed_each, open_apart, open_plain
from distill.pruning.choosing.gguf_judge import log_softmax
from distill.templates.template import Template
from distill.util.machine import cores

WINDOW = 512
WINDOWS = 14  # of each kind of text
ANSWER = 96

Logits = Callable[[list[int], int], np.ndarray]  # for so many of the last tokens


@dataclass(frozen=True)
class Passage:
    tokens: list[int]
    scored: int  # of the last tokens
    chances: Sequence[float] = ()  # Its writer gave these to them.


def ordinary(prompts: list[Prompt], model: Model) -> dict[str, list[Passage]]:
    """The prose is that of the longest prompts, which quote news and Wikipedia."""
    questions = sorted((p.messages[-1]["content"] for p in prompts), key=len, reverse=True)
    texts = {
        "prose": "\n\n".join(questions),
        "manual": "\n\n".join(dict.fromkeys(topics.values())),
        "code": inspect.getsource(argparse) + inspect.getsource(tarfile),
    }
    bos = model.vocabulary.added_bos
    found = {}
    for kind, text in texts.items():
        tokens = model.tokenize(text)
        stride = WINDOW if kind == "prose" else len(tokens) // WINDOWS
        starts = range(0, len(tokens) - 1, stride)[:WINDOWS]
        windows = [[*([] if bos is None else [bos]), *tokens[at:]][:WINDOW] for at in starts]
        found[kind] = [Passage(window, len(window) - 1) for window in windows]
    return found


def answers(
    prompts: list[Prompt], model: Model, most: int = ANSWER, temperature: float = 0
) -> list[Passage]:
    """Gives each prompt with the model's answer. One that is too long for it loses its start."""
    template = Template(model)
    asked = [prompt.tokens(template)[most - model.trained_context :] for prompt in prompts]
    rng = np.random.default_rng(0)
    some = (asked[start : start + 16] for start in range(0, len(asked), 16))
    return [own for group in some for own in _answered(model, group, most, temperature, rng)]


def chances(logits: np.ndarray, temperature: float) -> np.ndarray:
    odds = np.exp((logits - logits.max()) / max(temperature, 1e-9), dtype=float)
    return odds / odds.sum()


def logits_of(model: str | Path, size: int = WINDOW) -> Logits:
    context = open_plain(Model(as_gguf(model)), size, cores())

    def logits(tokens: list[int], outputs: int) -> np.ndarray:
        context.rewind(0)
        return context.feed(tokens, outputs)

    return logits


def sums(logits: Logits, passages: list[Passage]) -> np.ndarray:
    """Gives a row for each passage: its tokens, their loss, and how many were the likeliest."""
    rows = []
    for passage in passages:
        wanted = passage.tokens[-passage.scored :]
        given = logits(passage.tokens[:-1], passage.scored)
        loss = -sum(float(log_softmax(row)[t]) for row, t in zip(given, wanted, strict=True))
        rows.append((passage.scored, loss, (given.argmax(1) == wanted).sum()))
    return np.array(rows, float)


def _answered(
    model: Model, prompts: list[list[int]], most: int, temperature: float, rng: np.random.Generator
) -> list[Passage]:
    slots = open_apart(model, max(map(len, prompts)) + most, cores(), len(prompts))
    written: list[list[int]] = [[] for _ in prompts]
    given: list[list[float]] = [[] for _ in prompts]

    def choose(number: int, logits: np.ndarray) -> None:
        own = chances(logits, temperature)
        token = rng.choice(len(own), p=own) if temperature else logits.argmax()
        written[number].append(int(token))
        given[number].append(own[token])

    for number, prompt in enumerate(prompts):
        choose(number, slots[number].feed(prompt)[0])
    while live := {
        number: own[-1:]
        for number, own in enumerate(written)
        if len(own) < most and own[-1] not in model.end_tokens
    }:
        logits = feed_each({slots[number]: last for number, last in live.items()})
        for number, row in zip(live, logits, strict=True):
            choose(number, row)
    each = zip(prompts, written, given, strict=True)
    return [Passage(prompt + own, len(own), odds) for prompt, own, odds in each]
