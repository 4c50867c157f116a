"""Makes the target its own draft, by a short search for the layers that it can best do without."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import perf_counter

import numpy as np

from distill.decode.cost import best_length, step_work
from distill.decode.timing import ROOM, time_steps
from distill.llamacpp import Model, Slot, open_plain, open_slot, place
from distill.llamacpp.contexts.layout import BATCH
from distill.llamacpp.layers.bypass import Bypass
from distill.llamacpp.layers.cutting import kept_parts
from distill.llamacpp.layers.skipping import require_skippable, without_layers
from distill.templates.template import Template
from distill.util.errors import DistillError
from distill.util.files import (
    cache_home,
    digest,
    fingerprint,
    read_json,
    scratch_folder,
    write_json,
)
from distill.util.progress import note, progress
from distill.util.units import show_bytes

FORMAT = 1

_PROMPTS = (
    "Explain why bread rises in a warm kitchen.",
    "Write a Python function that counts the vowels in a word.",
    "A train covers 150 km in 2 hours. How far does it go in 5? Show your steps.",
    "Write a short note that thanks a neighbour for watering the plants.",
)
_ANSWER = 40  # tokens
_SECONDS = 40  # for ranking the layers; a slow target has them ranked in groups
_FEWEST_GROUPS = 6
_SHARES = (0.25, 0.33, 0.42, 0.5, 0.62, 0.75)  # of the layers, skipped
MOST_KEPT = 1 - _SHARES[0]


def self_draft(target: Model, gpu_layers: int, threads: int) -> Model:
    file = target.file
    depth = require_skippable(target.file, target.name)
    weights_key = fingerprint(file.parts)
    timed_with = place("auto" if gpu_layers else "cpu", threads).conditions()
    kept = cache_home() / "self" / f"{digest(weights_key, timed_with, _PROMPTS, _SHARES)}.json"
    if not (skipped := _stored(kept, depth)):
        with scratch_folder(kept.parent) as scratch:
            model = _searched(target, gpu_layers)
            choice = _Search(model, threads, scratch / "trial.gguf").run(depth)
            del model
        write_json(kept, {"format": FORMAT, **choice})
        skipped = _stored(kept, depth)
    copy = kept.with_name(f"{digest(weights_key, skipped)}.gguf")
    draft = without_layers(file, skipped, gpu_layers, copy)
    weights = "shares the target's weights."
    if not draft.shares_weights:
        weights = f"loads a copy of {show_bytes(copy.stat().st_size)}: {copy}"
    note(f"self skips {len(skipped)} of {depth} layers, and {weights}")
    return draft


def _searched(target: Model, gpu_layers: int) -> Model:
    """Gives the whole model where its draft will run. What is there already is not loaded again."""
    if gpu_layers and target.gpu_layers and not target.vocab_only:
        return target
    return place("auto" if gpu_layers else "cpu").load(target.file.parts[0], BATCH)


def _stored(path: Path, depth: int) -> list[int]:
    """Gives the skipped layers, or none if the search must be made again."""
    with suppress(OSError, DistillError, KeyError, TypeError):
        choice = read_json(path)
        if choice["format"] == FORMAT and {*choice["skipped"]} <= {*range(1, depth - 1)}:
            return choice["skipped"]
    return []


class _Search:
    """It runs on the target's own greedy answers. A GPU bypasses layers, which needs no copy."""

    def __init__(self, model: Model, threads: int, copy: Path) -> None:
        self._file = model.file
        self._threads = threads
        self._copy = copy
        self._bypass = Bypass(model, threads) if model.gpu_layers else None
        template = Template(model)
        self._work = step_work(model.step_bytes, model.file.depth, bool(self._bypass))
        room = max(min(model.trained_context, BATCH) - _ANSWER - ROOM, 1)
        prompts = [template.encode([{"role": "user", "content": p}])[-room:] for p in _PROMPTS]
        self._size = max(map(len, prompts)) + _ANSWER + ROOM
        context = open_slot(model, self._size, threads)
        self._texts = [self._answered(context, prompt) for prompt in prompts]
        self._verify = time_steps(context).verify

    def run(self, depth: int) -> dict[str, object]:
        """The first and the last layer always stay."""
        with progress("self") as advance:
            began = perf_counter()
            inner = np.arange(1, depth - 1)
            self._trial([])
            count = max(int(_SECONDS / (perf_counter() - began)), _FEWEST_GROUPS)
            groups = np.array_split(inner, min(count, len(inner)))
            losses = []
            for number, group in enumerate(groups):
                advance(number / (len(groups) + len(_SHARES)), "ranking the layers")
                losses.append(self._trial(group.tolist())["loss"] / len(group))
            order = np.concatenate([groups[i] for i in np.argsort(losses)]).tolist()
            tried: list[tuple[dict[str, float], list[int]]] = []
            for size in sorted({min(max(round(s * depth), 1), len(order)) for s in _SHARES}):
                advance((len(groups) + len(tried)) / (len(groups) + len(_SHARES)), "choosing")
                tried.append((self._trial(order[:size]), sorted(order[:size])))
            best, skipped = max(tried, key=lambda pair: pair[0]["speedup"])
            advance(1, f"agreement {best['agreement']:.2f} at a cost of {best['cost']:.2f}")
        return {"skipped": skipped, "tried": [row | {"skipped": s} for row, s in tried]}

    def _answered(self, context: Slot, prompt: list[int]) -> tuple[list[int], list[int]]:
        context.rewind(0)
        answer = [int(context.feed(prompt).argmax())]
        while len(answer) < _ANSWER and answer[-1] not in context.model.end_tokens:
            answer.append(int(context.feed(answer[-1:]).argmax()))
        return prompt, answer

    def _reader(self, skipped: list[int]) -> Callable[[list[int], int], np.ndarray]:
        """It gives the logits after the last so many of some tokens."""
        if bypass := self._bypass:
            return lambda tokens, outputs: bypass.logits(tokens, skipped)[-outputs:]
        model = without_layers(self._file, skipped, 0, self._copy)
        context = open_plain(model, self._size, self._threads)

        def read(tokens: list[int], outputs: int) -> np.ndarray:
            context.rewind(0)
            return context.feed(tokens, outputs)

        return read

    def _trial(self, skipped: list[int]) -> dict[str, float]:
        read = self._reader(skipped)
        hits = []
        losses = []
        for prompt, answer in self._texts:
            logits = read(prompt + answer[:-1], len(answer))
            logits = logits - logits.max(1, keepdims=True)
            chosen = logits[np.arange(len(answer)), answer]
            hits += (chosen == 0).tolist()
            losses += (np.log(np.exp(logits).sum(1)) - chosen).tolist()
        self._copy.unlink(missing_ok=True)
        agreement = float(np.mean(hits))
        cut = self._file.altered(*kept_parts(self._file, skipped))
        cost = step_work(cut.step_bytes, cut.depth, bool(self._bypass)) / self._work
        speedup = best_length(self._verify, cost, agreement)[1]
        loss = float(np.nan_to_num(np.mean(losses), nan=1e9))
        return {"agreement": agreement, "loss": loss, "cost": cost, "speedup": speedup}
