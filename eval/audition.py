"""Tries drafts on a little of the target's own text, to choose among them.

Its prompts are none of those that a report is measured on.
"""

import sys
import tomllib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from time import monotonic

import numpy as np

from distill.data.prompts import Encoder, Prompt
from distill.decode.drafters import Drafter
from distill.decode.sampling import Sampler
from distill.decode.timing import ROOM, Timings, time_steps
from distill.engine.drafting import drafters_for
from distill.engine.drafts import MTP, DraftSource
from distill.formats.cache import Cache
from distill.formats.gguf_file import GGUFFile
from distill.formats.samples import ROW, Role, Sample
from distill.llamacpp import Model, Placement, Slot, feed_each, open_apart, open_slot
from distill.models.fingerprint import model_fingerprint
from distill.templates.template import Template
from distill.util.errors import DistillError
from distill.util.files import cache_home, digest
from distill.util.privacy import private_folder
from distill.util.progress import note, progress
from distill.util.tokens import shared_prefix

_ANSWER = 64  # tokens
_SHORTEST_ANSWER = 16
_LONGEST_ANSWER = 192
_LONGEST_PROMPT = 2048
_AT_ONCE = 16  # prompts
_FEWEST_PROMPTS = 4
_SECONDS = 60  # A slow target answers fewer prompts, and more briefly.
_ROWS = 64  # So many vocabulary-sized distributions are held at once.
_TIMED_TEXT = 192  # tokens
_USUAL_DRAFT = 1 << 29  # bytes


@dataclass(frozen=True)
class Result:
    file: GGUFFile
    agreement: float
    cost: float  # of a guess, in target steps
    speedup: float


@dataclass(frozen=True)
class Audition:
    results: dict[str, Result]
    lookup: float = 1  # its speed-up
    shared_pairs: float = 0


def audition(
    target: Path,
    drafts: Sequence[str],
    placement: Placement,
    thinking: bool | None,
    prompts: Sequence[Prompt] = (),
) -> Audition:
    """A draft that can't be loaded is left out.

    Here and below, the user's `prompts` stand in for the built-in ones.
    """
    model = placement.load(target, drafts=len(drafts) * _USUAL_DRAFT, mtp=MTP in drafts)
    samples = answers(model, placement.threads, thinking, prompts)
    context = context_for(model, samples, placement.threads)
    files: dict[str, GGUFFile] = {}
    drafters = []
    for name in drafts:
        try:
            source = DraftSource.of(name, target, placement.draft_gpu_layers)
            draft = source.load_for(model, placement.threads)
            assert draft
            drafters += drafters_for(draft, [context], placement.threads)
            files[name] = draft.file
        except DistillError as error:
            note(f"{name} is left out: {error}")
    agreements, timings = score(context, drafters, samples)
    results = {
        name: Result(file, agreement, cost, timings.speedup(cost, agreement))
        for (name, file), agreement, cost in zip(
            files.items(), agreements, timings.drafts, strict=True
        )
    }
    return Audition(results, timings.speedup(0, 0), shared_pairs(samples))


def shared_pairs(samples: list[Sample]) -> float:
    """Gives the share of the answers' pairs of tokens that another answer has too."""
    rows = (sample[sample["role"] == Role.ANSWER] for sample in samples)
    pairs = [[*zip(own["token"].tolist(), own["top"][:, 0].tolist(), strict=True)] for own in rows]
    answers_with = Counter(pair for own in pairs for pair in set(own))
    return float(np.mean([answers_with[pair] > 1 for own in pairs for pair in own]))


def audition_prompts(key: str = "prompts") -> list[str]:
    return tomllib.loads((files(__package__) / "audition.toml").read_text("utf-8"))[key]


def answers(
    target: Model, threads: int, thinking: bool | None, prompts: Sequence[Prompt] = ()
) -> list[Sample]:
    """Gives the target's greedy answers, which are written once and kept in the cache."""
    encoded = _encoded(target, prompts[:_AT_ONCE], thinking, _ANSWER)
    encoded = encoded or _encoded(target, _built_in("prompts"), thinking, _ANSWER)
    return kept_answers(target, encoded, threads, _ANSWER, _SECONDS)


def kept_answers(
    target: Model, prompts: list[list[int]], threads: int, longest: int, seconds: float
) -> list[Sample]:
    key = digest(model_fingerprint(target.file.parts[0]), prompts, longest)
    cache = Cache(private_folder(cache_home() / "auditions") / key, key)
    cache.roll_back()
    if not cache.shards:
        cache.append(_write(target, prompts, threads, longest, seconds))
    return list(cache.samples())


def more_answers(
    target: Model,
    threads: int,
    thinking: bool | None,
    tokens: int,
    seconds: float,
    prompts: Sequence[Prompt] = (),
) -> list[Sample]:
    """Writes up to about so many `tokens`, to choose among checkpoints, which differ little."""
    prompts = prompts or _built_in("prompts", "more_prompts")
    count = min(max(tokens // _ANSWER, _FEWEST_PROMPTS), len(prompts))
    length = min(max(tokens // count, _ANSWER), _LONGEST_ANSWER, target.trained_context // 2)
    encoded = _encoded(target, prompts[:count], thinking, length)
    end = monotonic() + seconds
    samples: list[Sample] = []
    for start in range(0, len(encoded), _AT_ONCE):
        if (left := end - monotonic()) > 0 or not samples:
            samples += _write(target, encoded[start : start + _AT_ONCE], threads, length, left)
    return samples


def context_for(target: Model, samples: list[Sample], threads: int) -> Slot:
    return open_slot(target, max(map(len, samples)) + ROOM, threads, shows_layers=True)


def score(
    target: Slot, drafters: Sequence[Drafter], samples: list[Sample]
) -> tuple[list[float], Timings]:
    """Gives each drafter's agreement on the samples' answers, and what its guesses cost."""
    agreed = np.zeros(len(drafters))
    count = 0
    greedy = Sampler(0, 0)
    for sample in samples:
        tokens = sample["token"].tolist()
        answered = sample["role"] == Role.ANSWER
        if target.context.taps.layers:
            target.rewind(shared_prefix([target.tokens, tokens]))
            target.feed_for_states(tokens[len(target.tokens) :])
        count += answered.sum()
        for number, drafter in enumerate(drafters):
            drafter.align(tokens, 0)
            for start in range(answered.argmax(), len(tokens), _ROWS):
                rows = slice(start, min(start + _ROWS, len(tokens)))
                probs = drafter.distributions(tokens[: rows.stop], rows.stop - start, greedy)
                hits = probs[np.arange(len(probs)), sample["top"][rows, 0]]
                agreed[number] += hits[answered[rows]].sum()
    target.rewind(0)
    target.feed(samples[0]["token"][-max(min(target.size - ROOM, _TIMED_TEXT), 1) :].tolist(), 0)
    return (agreed / count).tolist(), time_steps(target, drafters)


def _built_in(*keys: str) -> list[Prompt]:
    return [Prompt.of(text) for key in keys for text in audition_prompts(key)]


def _encoded(
    target: Model, prompts: Sequence[Prompt], thinking: bool | None, answer: int
) -> list[list[int]]:
    """One that is too long loses its start, and one that the template refuses is left out."""
    encode = Encoder(Template(target, thinking), sys.maxsize)
    room = min(max(target.trained_context - answer - ROOM, 1), _LONGEST_PROMPT)
    return [tokens[-room:] for tokens in map(encode, prompts) if tokens]


def _write(
    target: Model, prompts: list[list[int]], threads: int, longest: int, seconds: float
) -> list[Sample]:
    """Answers all of them in lockstep. One that has ended goes on, to keep the batch whole."""
    began = monotonic()
    slots = open_apart(target, max(map(len, prompts)) + longest, threads, len(prompts))
    shared = shared_prefix([prompt[:-1] for prompt in prompts])
    written: list[list[int]] = []
    with progress("audition") as advance:
        slots[0].feed(prompts[0][:shared], 0)
        for slot in slots[1:]:
            slot.copy(slots[0], shared)
        for sequence, prompt in enumerate(prompts):
            if sequence >= _FEWEST_PROMPTS and monotonic() - began > seconds / 2:
                break
            advance(sequence / len(prompts) / 2, "the target reads a few prompts")
            written.append([int(slots[sequence].feed(prompt[shared:]).argmax())])
        for length in range(1, longest):
            is_late = length >= _SHORTEST_ANSWER and monotonic() - began > seconds
            if is_late or all(map(target.end_tokens.intersection, written)):
                break
            advance((1 + length / longest) / 2, "the target answers them")
            logits = feed_each({slots[number]: own[-1:] for number, own in enumerate(written)})
            for own, token in zip(written, logits.argmax(1).tolist(), strict=True):
                own.append(token)
        advance(1, f"{len(written)} answers")
    return [_sample(*pair, target.end_tokens) for pair in zip(prompts, written, strict=False)]


def _sample(prompt: list[int], answer: list[int], ends: frozenset[int]) -> Sample:
    length = next((at + 1 for at, token in enumerate(answer) if token in ends), len(answer))
    sample = np.zeros(len(prompt) + length - 1, ROW)
    sample["token"] = prompt + answer[: length - 1]
    sample["role"][-length:] = Role.ANSWER
    sample["top"][-length:, 0] = answer[:length]
    sample["logprob"][-length:, 1:] = -np.inf
    return sample
