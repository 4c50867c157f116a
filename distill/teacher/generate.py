"""Fills the cache, on a server or on whichever engine is faster here."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from random import Random
from typing import Any

import numpy as np
import torch

from distill.budget import Allowance
from distill.cache import Cache, Sample
from distill.compute.device import open_device
from distill.errors import DistillError
from distill.llamacpp import Model
from distill.machine import Placement, free_memory
from distill.progress import note, progress
from distill.prompts import Prompt, fitting
from distill.teacher.conversation import Script
from distill.teacher.endpoint import Endpoint
from distill.teacher.engines import Engine, LlamaCppEngine, TorchEngine
from distill.teacher.scripts import ANSWER, SelfPrompter
from distill.teacher.served import write_served_wave
from distill.teacher.wave import write_wave
from distill.template import Messages, Template
from distill.units import show_count
from distill.weights import Weights

_TYPICAL_TOKENS = 280  # written in one conversation
_SELF_PROMPTED_LENGTH = 352
_MOST_ANSWERS = 8  # to each of the user's prompts
_LONGEST = 4096
_FEWEST = 6


@dataclass(frozen=True)
class _Writer:
    name: str
    rate: float  # tokens a second, until a wave has shown it
    capacity: Callable[[int], int]  # conversations in a wave, by their length
    write: Callable[..., list[Sample]]


def generate(
    teacher: Weights,
    target: Model,
    prompts: list[Prompt],
    cache: Cache,
    allowance: Allowance,
    *,
    placement: Placement,
    seed: int,
    layers: Sequence[int] = (),
    url: str | None = None,
) -> dict[str, Any]:
    """The user's prompts come first. The cache's features are the inputs of `layers`."""
    writer = _served(url, target) if url else _local(teacher, target, placement, layers, cache.row)
    rate = writer.rate
    template = Template(target)
    prompts = fitting(prompts, template, min(target.trained_context, _LONGEST) - ANSWER.most // 4)
    scripts = _scripts(template, [prompt.messages for prompt in prompts], seed)
    scripts = islice(scripts, sum(map(len, cache.shards)), None)
    began, before = time.monotonic(), cache.written

    def tokens_left() -> float:
        by_time = (allowance.seconds - allowance.elapsed) * rate
        return by_time if allowance.tokens is None else allowance.tokens - cache.written

    with progress("generate") as advance:

        def go_on(written: int) -> bool:
            total = cache.written + written
            used = allowance.used(total)
            advance(used, f"{show_count(total)} tokens")
            # However small the allowance, the first wave runs on until there are answers in it.
            return used < 1 or (not cache.shards and total < _FEWEST * _TYPICAL_TOKENS // 2)

        while go_on(0) and (not cache.shards or tokens_left() > _FEWEST * _TYPICAL_TOKENS / 4):
            wanted = max(round(tokens_left() / _TYPICAL_TOKENS), _FEWEST)
            wave, length = _next_wave(scripts, wanted, writer, teacher.shape.context)
            if not (wave := wave[: cache.room // length]):
                note("The cache has reached its planned limit, so the teacher stops here.")
                break
            rng = np.random.default_rng([seed, len(cache.shards)])
            if samples := writer.write(wave, length, target.end_tokens, rng, go_on):
                cache.append(samples)
                allowance.saved()
                rate = (cache.written - before) / (time.monotonic() - began)
            elif go_on(0):
                raise DistillError(
                    f"the teacher's context of {length} tokens leaves no room for an answer. "
                    "Use a teacher with a longer one."
                )
        advance(1, f"{show_count(cache.written)} tokens, {rate:.0f} a second on {writer.name}")
    return {"engine": writer.name, "tokens": cache.written, "tokens_per_second": rate}


def _local(
    teacher: Weights, target: Model, placement: Placement, layers: Sequence[int], row: np.dtype
) -> _Writer:
    device = open_device(placement)
    engine, rate = fastest_engine(teacher, target, device, placement.thread_count, layers)
    write = partial(write_wave, engine, row_type=row)
    return _Writer(engine.name, rate, partial(_capacity, teacher, device), write)


def _served(url: str, target: Model) -> _Writer:
    """Its rate is a high guess: a served wave that is cut short loses little."""
    endpoint = Endpoint(url, target)
    wave, write = 4 * max(endpoint.requests_at_once, 8), partial(write_served_wave, endpoint)
    return _Writer("a server", 30 * wave, lambda length: wave, write)


def fastest_engine(
    teacher: Weights, target: Model, device: torch.device, threads: int, layers: Sequence[int] = ()
) -> tuple[Engine, float]:
    engines: list[Engine] = [LlamaCppEngine(target, threads, layers)]
    room = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_memory()
    if 4 * teacher.shape.parameters < 0.6 * room and teacher.shape.vocab == target.vocab_size:
        engines.append(TorchEngine(teacher, device, layers=layers))
    sequences = min(32, _capacity(teacher, device, 256))
    held = min(_SELF_PROMPTED_LENGTH // 3, teacher.shape.context // 2)
    rates = [_probe(engine, sequences, held) for engine in engines]
    return engines[int(np.argmax(rates))], max(rates)


def _probe(engine: Engine, sequences: int, held: int) -> float:
    """After `held` tokens, since the engines differ most in attention."""
    engine.start([0] * held, sequences, held + 3)
    times = []
    for step in range(3):
        began = time.perf_counter()
        engine.step([[step]] * sequences)[0, 0].item()
        times.append(time.perf_counter() - began)
    return sequences / min(times)


def _capacity(teacher: Weights, device: torch.device, length: int) -> int:
    """How many sequences to decode at once: enough to be bound by compute, if their KV fits."""
    shape = teacher.shape
    kv_bytes = 4 * shape.layers * shape.kv_heads * shape.head_size * length
    if device.type == "cuda":
        return int(np.clip(torch.cuda.mem_get_info(device)[1] // 4 // kv_bytes, 1, 256))
    room = min(max(2 << 30, shape.parameters * 4), free_memory() // 2)
    return int(np.clip(room // kv_bytes, 1, 120))


def _next_wave(
    scripts: Iterator[Script], wanted: int, writer: _Writer, context: int
) -> tuple[list[Script], int]:
    wave: list[Script] = []
    length = _SELF_PROMPTED_LENGTH
    while len(wave) < min(wanted, writer.capacity(length)):
        wave.append(next(scripts))
        prompt = wave[-1][0]
        assert isinstance(prompt, list)
        length = max(length, len(prompt) + ANSWER.most)
    return wave, min(length, context)


def _scripts(template: Template, prompts: list[Messages], seed: int) -> Iterator[Script]:
    rng = Random(seed)
    prompter = SelfPrompter(template)
    for answers in range(_MOST_ANSWERS):
        shuffled = rng.sample(prompts, len(prompts))
        for start in range(0, len(shuffled), 256):
            # Prompts of like length share a wave, so that they are read many tokens a step.
            for tokens in sorted(map(template.encode, shuffled[start : start + 256]), key=len):
                yield [tokens, ANSWER]
            if answers:  # a few prompts, answered over and over, would be learnt by heart
                yield from (prompter.script(rng) for _ in shuffled[start : start + 256])
    while True:
        yield prompter.script(rng)
