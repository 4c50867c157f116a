"""Exports a student in several ways, and keeps the one that should decode fastest."""

import tempfile
from dataclasses import asdict, dataclass
from math import inf
from pathlib import Path
from typing import Any

import numpy as np

from distill.decode import cost
from distill.decode.drafters import Drafter
from distill.decode.sampling import Sampler
from distill.decode.timing import ROOM, time_steps
from distill.export.convert import common_tokens, convert, tensor_types, vocabulary_keys
from distill.families.shape import Shape
from distill.formats.cache import Role, Sample, token_uses
from distill.llamacpp import Context, Model, gpu_layers_for
from distill.methods.eagle3.layout import HeadShape
from distill.methods.loading import drafter_for, load
from distill.methods.medusa.layout import MedusaShape
from distill.models.weights import Weights, model_fingerprint
from distill.util.machine import Placement, free_memory
from distill.util.progress import progress
from distill.util.timed_choices import remembered

_TYPES = (("Q8_0", "Q8_0"), ("Q8_0", "Q4_0"), ("Q4_0", "Q8_0"), ("Q4_0", "Q4_0"))
_HEAD_TOKENS = 16384
_MOST_TRIED = 4 * 10**9  # parameters
_ROWS = 64  # of vocabulary-sized distributions, held at once
_WORTH_IT = 1.01  # what a rougher packing must gain, since timings are noisy


@dataclass(frozen=True)
class Packing:
    body: str
    head: str
    head_tokens: int = 0  # all of them


def packings(shape: Shape, quant: str | None, memory: int | None) -> list[Packing]:
    """The most faithful first. A `quant` that the user chose leaves only trimming open."""
    if shape.parameters > min((memory or inf) / 16, _MOST_TRIED):  # all are loaded at once
        return [Packing(quant or _TYPES[0][0], quant or _TYPES[0][1])]
    if quant:
        types: tuple[tuple[str, str], ...] = ((quant, quant),)
    else:
        widths = [dims[1] for dims in shape.tensors().values() if len(dims) == 2]
        k_quants = all(width % 256 == 0 for width in widths) and not isinstance(shape, MedusaShape)
        types = _TYPES + (("Q4_K_S", "Q4_K"),) * k_quants
    whole = [Packing(*pair) for pair in types]
    if isinstance(shape, HeadShape) or shape.vocab < 2 * _HEAD_TOKENS:
        return whole
    # A trimmed head is small, so its type matters little for speed.
    return whole + [
        Packing(p.body, p.head, _HEAD_TOKENS) for p in whole if quant or p.head == "Q8_0"
    ]


def pack(
    student: Path,
    out: Path,
    target: Path,
    quant: str | None,
    texts: tuple[list[Sample], list[Sample]],
    placement: Placement,
    **options: Any,
) -> dict[str, Any]:
    """`texts` are those trained on and those to judge by. `options` go to `convert`."""
    shape, keys, (trained, held_out) = Weights(student).shape, vocabulary_keys(target), texts
    ways, threads = packings(shape, quant, free_memory()), placement.thread_count
    uses = token_uses(trained, shape.vocab) if ways[-1].head_tokens else None
    model = Model(target, gpu_layers=gpu_layers_for(placement.device, placement.gpu_layers))
    layers = gpu_layers_for(placement.device, placement.draft_gpu_layers)
    context = Context(model, max(map(len, held_out)) + ROOM, threads)
    with (
        tempfile.TemporaryDirectory(dir=out.parent, prefix=".", suffix=".partial") as scratch,
        progress("export") as advance,
    ):
        paths = [Path(scratch, f"{n}.gguf") for n in range(len(ways))]
        drafters: list[Drafter] = []
        for way, path in zip(ways, paths, strict=True):
            advance(len(drafters) / len(ways) / 2, f"{way.body}, head {way.head}")
            tokens = common_tokens(keys, way.head_tokens, uses) if way.head_tokens else ()
            convert(
                student, path, way.body, match=keys, head=way.head, head_tokens=tokens, **options
            )
            drafters.append(
                drafter_for(context, load(path, layers), context.size, threads, path.parent)
            )
        advance(0.5, "measuring each")
        agreements = _agreements(context, drafters, held_out)
        context.rewind(0)
        context.feed(held_out[0]["token"][: max(min(context.size - ROOM, 192), 1)].tolist(), 0)
        timings = time_steps(context, drafters)
        tried = [
            asdict(way)
            | {"cost": share, "agreement": agreement}
            | {"speedup": cost.expected_speedup(timings.verify, share, agreement)}
            for way, share, agreement in zip(ways, timings.drafts, agreements, strict=True)
        ]
        best = max(range(len(ways)), key=lambda n: tried[n]["speedup"] * (1 if n else _WORTH_IT))
        question = [
            "packing",
            model_fingerprint(student),
            model_fingerprint(target),
            repr(placement),
        ]
        best = remembered(question, list(map(repr, ways)), lambda: best)
        del drafters
        paths[best].replace(out)
        advance(1, f"{ways[best].body}, head {ways[best].head}")
    return {"types": tensor_types(out), **tried[best], "tried": tried}


def pack_unmeasured(
    student: Path, out: Path, vocabulary: Path, quant: str | None, **options: Any
) -> dict[str, Any]:
    """For a target that can't be loaded here."""
    way = packings(Weights(student).shape, quant, None)[0]
    convert(student, out, way.body, match=vocabulary_keys(vocabulary), head=way.head, **options)
    return {"types": tensor_types(out), **asdict(way), "tried": []}


def _agreements(target: Context, drafters: list[Drafter], samples: list[Sample]) -> list[float]:
    agreed, count, greedy = np.zeros(len(drafters)), 0, Sampler(0, 0)
    for sample in samples:
        tokens, answers = sample["token"].tolist(), sample["role"] == Role.ANSWER
        if target.states.layers:
            target.rewind(0)
            target.feed_for_states(tokens)
        count += answers.sum()
        for number, drafter in enumerate(drafters):
            drafter.align(tokens, 0)
            for start in range(answers.argmax(), len(tokens), _ROWS):
                rows = slice(start, min(start + _ROWS, len(tokens)))
                probs = drafter.forecast(tokens[: rows.stop], rows.stop - start, greedy)
                hits = probs[np.arange(len(probs)), sample["top"][rows, 0]]
                agreed[number] += hits[answers[rows]].sum()
    return (agreed / count).tolist()
