"""What a pass costs on our kernel and on llama.cpp's code, beside the machine's two limits.

Passes follow 128 tokens of context, with logits for every token. A prompt has 512 tokens, and
writing is one step of 32 sequences. llama.cpp counts at its faster mode of attention.

Usage: python -m benchmarks.passes GGUF [ROUNDS]
       python -m benchmarks.passes types [TYPE...]   (each on a dummy model of one layer)
"""

import ctypes
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from math import prod
from pathlib import Path
from time import perf_counter

import llama_cpp
import numpy as np
import pytest
from gguf import GGMLQuantizationType, GGUFReader

from benchmarks.common import conclude
from distill.families.llama import LLAMA
from distill.families.shape import Shape
from distill.kernel import layout
from distill.kernel.building import entry
from distill.llamacpp import Model, Slot, feed_each, kernel, open_apart, open_slot
from distill.planner.dummy_model import dummy_model
from distill.util.machine import StealMeter, cores

SIZES = (1, 2, 3, 4, 6, 8, 16)
CONTEXT = 128
PROMPT = 512
SEQUENCES = 32
MOST_STEAL = 0.03
WORKS = (*SIZES, "prompt", "writing")
TYPES = *layout.QUANTISED, *layout.FLOATS
SHAPE = Shape(
    layers=1,
    hidden=2048,
    heads=16,
    kv_heads=4,
    head_size=128,
    ffn=6144,
    vocab=4096,
    context=1024,
    norm_eps=1e-5,
    tied=True,
    rope={"rope_type": "default", "rope_theta": 10000.0},
)


class Limits:
    def __init__(self, kind: str) -> None:
        function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)
        self._read, self._multiply = (
            function(entry(kind, "benchmarks.limits:", name))
            for name in ("read_bytes", "multiply_bytes")
        )
        self._shares = np.array_split(np.ones(1 << 30, np.uint8), cores())

    def bytes_a_second(self) -> float:
        return self._rate(lambda share: self._read(share.ctypes.data, len(share) // 64 * 64))

    def multiply_adds_a_second(self) -> float:
        return self._rate(lambda share: self._multiply(share.ctypes.data, 10**7))

    def _rate(self, work: Callable[[np.ndarray], int]) -> float:
        """The second time, since llama.cpp's threads spin for a while after a pass."""
        with ThreadPoolExecutor(cores()) as pool:
            for _ in range(2):
                began = perf_counter()
                rate = sum(pool.map(work, self._shares)) / (perf_counter() - began)
        return rate


@contextmanager
def attending(flash: bool) -> Iterator[None]:
    """Gives the contexts that are opened in it this mode of attention."""
    make = llama_cpp.llama_init_from_model

    def with_flash(handle: object, params: llama_cpp.llama_context_params) -> object:
        params.flash_attn_type = flash
        return make(handle, params)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llama_cpp, "llama_init_from_model", with_flash)
        yield


def passes_of(model: Model, flash: bool) -> dict[int | str, Callable[[], float]]:
    """Each gives the seconds that it took."""
    with attending(flash):
        one = open_slot(model, PROMPT, cores())
        many = open_apart(model, 256, cores(), SEQUENCES)
    text = np.random.default_rng(0).integers(model.vocab_size, size=PROMPT).tolist()
    one.feed(text[:CONTEXT])
    many[0].feed(text[:CONTEXT])
    for slot in many[1:]:
        slot.copy(many[0], CONTEXT)

    def timed(held: int, feeds: dict[Slot, Sequence[int]], outputs: int) -> float:
        for slot in feeds:
            slot.rewind(held)
        began = perf_counter()
        feed_each(feeds, outputs)
        return perf_counter() - began

    return {
        **{n: partial(timed, CONTEXT, {one: text[-n:]}, n) for n in SIZES},
        "prompt": partial(timed, 0, {one: text}, 1),
        "writing": partial(timed, CONTEXT, {slot: [text[slot.number]] for slot in many}, 1),
    }


def timers_for(model: Model) -> dict[object, Callable[[], float]]:
    """Gives each pass on our kernel, and on llama.cpp's code in both modes of attention."""
    stock = Model(model.file.parts[0], own_kernel=False)
    contenders = {"ours": passes_of(model, True)}
    contenders |= {f"flash {flash}": passes_of(stock, flash) for flash in (True, False)}
    return {(name, work): passes[work] for work in WORKS for name, passes in contenders.items()}


def work_of(model: Model) -> tuple[float, float]:
    """The bytes and the weights that one token reads."""
    used = model.setting("expert_used_count", 1) / max(model.setting("expert_count", 1), 1)
    tensors = model.file.tensors
    unread = "token_embd.weight" if "output.weight" in tensors else None
    shares = [(t, used if len(t.dims) == 3 else 1) for name, t in tensors.items() if name != unread]
    return sum(t.data.nbytes * s for t, s in shares), sum(prod(t.dims) * s for t, s in shares)


def medians(timers: dict[object, Callable[[], float]], rounds: int) -> dict[object, float]:
    """The timers take turns, and a round in which the host took the CPU is done again."""
    kept = []
    while len(kept) < rounds:
        meter = StealMeter()
        figures = [timer() for timer in timers.values()]
        if meter.share() <= MOST_STEAL:
            kept.append(figures)
    return dict(zip(timers, np.median(kept, 0).tolist(), strict=True))


def fastest_stock(median: dict[object, float], work: int | str) -> float:
    return min(median[f"flash {flash}", work] for flash in (True, False))


def by_type(*types: str) -> None:
    figures = {}
    for name in types or TYPES:
        with tempfile.TemporaryDirectory() as scratch:
            path = dummy_model(LLAMA, SHAPE, GGMLQuantizationType[name], Path(scratch))
            for tensor in GGUFReader(path, "r+").tensors:
                tensor.data.view(np.uint8)[:] = 0x21  # In MXFP4, zeros would be slow denormals.
            median = medians(timers_for(Model(path)), 5)
        figures[name] = {w: round(fastest_stock(median, w) / median["ours", w], 2) for w in WORKS}
    conclude(figures, {f"{n}: never slower": min(row.values()) >= 1 for n, row in figures.items()})


def by_size(path: Path, rounds: int) -> None:
    model = Model(path)
    kind = kernel.in_use()
    assert kind
    limits = Limits(kind)
    timers = {"bytes": limits.bytes_a_second, "multiply-adds": limits.multiply_adds_a_second}
    median = medians(timers | timers_for(model), rounds)
    size, weights = work_of(model)
    rows = {}
    for work in WORKS:
        ours = median["ours", work]
        theirs = fastest_stock(median, work)
        tokens = {"prompt": PROMPT, "writing": SEQUENCES}.get(work, work)
        row = {
            "ms": 1000 * ours,
            "llama.cpp's ms": 1000 * theirs,
            "speed-up": theirs / ours,
            "share of the bytes' limit": size / median["bytes"] / ours,
            "share of the multiply-adds' limit": tokens * weights / median["multiply-adds"] / ours,
        }
        rows[work] = {name: round(figure, 2) for name, figure in row.items()}
    lead = 1.5 if kind == "avx2" else 1
    targets = {"never slower": all(row["speed-up"] >= 1 for row in rows.values())}
    if path.stem.endswith("Q4_K_M"):
        targets |= {
            f"{work}: {lead}x": rows[work]["speed-up"] >= lead for work in ("prompt", "writing")
        }
        if not model.setting("expert_count"):  # Four tokens read more experts than one does.
            targets["4 tokens in 1.6 reads"] = rows[4]["share of the bytes' limit"] >= 1 / 1.6
    conclude(
        {f"G {n} a second": median[n] / 1e9 for n in ("bytes", "multiply-adds")} | rows, targets
    )


if __name__ == "__main__":
    if sys.argv[1] == "types":
        by_type(*sys.argv[2:])
    else:
        by_size(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 7)
