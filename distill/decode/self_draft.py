"""Makes the target its own draft, by a short search for the layers that it can best do without."""

from contextlib import suppress
from pathlib import Path
from time import perf_counter

import numpy as np

from distill.decode.cost import best_length
from distill.decode.timing import ROOM, time_steps
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import Context, Model, open_context
from distill.llamacpp.skipping import require_skippable, without_layers
from distill.llamacpp.template import Template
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


def self_draft(target: Model, gpu_layers: int, threads: int) -> Model:
    file = target.file
    depth = require_skippable(target.file, target.name)
    kept = cache_home() / "self" / f"{fingerprint(file.parts)}.json"
    if not (skipped := _stored(kept, depth)):
        with scratch_folder(kept.parent) as scratch:
            choice = _Search(file, threads, scratch / "trial.gguf").run(depth)
        write_json(kept, {"format": FORMAT, **choice})
        skipped = _stored(kept, depth)
    copy = kept.with_name(f"{digest(kept.stem, skipped)}.gguf")
    draft = without_layers(file, skipped, gpu_layers, copy)
    note(
        f"self skips {len(skipped)} of {depth} layers, and "
        + ("shares the target's weights." if draft.shares_weights else f"loads a copy: {copy}")
    )
    return draft


def _stored(path: Path, depth: int) -> list[int]:
    """Gives the skipped layers, or none if the search must be made again."""
    with suppress(OSError, DistillError, KeyError, TypeError):
        choice = read_json(path)
        if choice["format"] == FORMAT and {*choice["skipped"]} <= {*range(1, depth - 1)}:
            return choice["skipped"]
    return []


class _Search:
    """It runs on the CPU, and on the target's own greedy answers."""

    def __init__(self, file: GGUFFile, threads: int, copy: Path) -> None:
        self._file = file
        self._threads = threads
        self._copy = copy
        model = Model(file.parts[0])
        template = Template(model)
        self._bytes = model.step_bytes
        room = max(model.trained_context - _ANSWER - ROOM, 1)
        prompts = [template.encode([{"role": "user", "content": p}])[-room:] for p in _PROMPTS]
        self._size = max(map(len, prompts)) + _ANSWER + ROOM
        context = open_context(model, self._size, threads)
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

    def _answered(self, context: Context, prompt: list[int]) -> tuple[list[int], list[int]]:
        context.rewind(0)
        answer = [int(context.feed(prompt).argmax())]
        while len(answer) < _ANSWER and answer[-1] not in context.model.end_tokens:
            answer.append(int(context.feed(answer[-1:]).argmax()))
        return prompt, answer

    def _trial(self, skipped: list[int]) -> dict[str, float]:
        model = without_layers(self._file, skipped, 0, self._copy)
        context = Context(model, self._size, self._threads)
        hits = []
        losses = []
        for prompt, answer in self._texts:
            context.rewind(0)
            logits = context.feed(prompt + answer[:-1], len(answer))
            logits = logits - logits.max(1, keepdims=True)
            chosen = logits[np.arange(len(answer)), answer]
            hits += (chosen == 0).tolist()
            losses += (np.log(np.exp(logits).sum(1)) - chosen).tolist()
        self._copy.unlink(missing_ok=True)
        agreement = float(np.mean(hits))
        cost = model.step_bytes / self._bytes
        speedup = best_length(self._verify, cost, agreement)[1]
        loss = float(np.nan_to_num(np.mean(losses), nan=1e9))
        return {"agreement": agreement, "loss": loss, "cost": cost, "speedup": speedup}
