"""What a token costs after a long context, on our kernel and on llama.cpp's code, for each cache.

llama.cpp counts at its faster mode of attention. Our kernel reads the context once for each mode,
and llama.cpp's code gets a copy of that cache.

Usage: python -m benchmarks.context GGUF [TOKENS] [ROUNDS]
"""

import ctypes
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter

import llama_cpp
import numpy as np

from benchmarks.common import conclude
from benchmarks.passes import attending, medians
from distill.llamacpp import Model, Slot, open_slot
from distill.llamacpp.devices.offload import Offload
from distill.util.machine import cores

MODES = ("f16", True), ("f16", False), ("q8_0", True)  # A quantised cache needs flash attention.


def copy_cache(source: Slot, slot: Slot) -> None:
    size = llama_cpp.llama_state_seq_get_size(source.context.handle, source.number)
    state = (ctypes.c_uint8 * size)()
    llama_cpp.llama_state_seq_get_data(source.context.handle, state, size, source.number)
    assert llama_cpp.llama_state_seq_set_data(slot.context.handle, state, size, slot.number)
    slot.adopt(source.tokens)


def one_token(slot: Slot, held: int) -> float:
    slot.rewind(held)
    began = perf_counter()
    slot.feed([1])
    return perf_counter() - began


def main(path: Path, tokens: int = 8000, rounds: int = 15) -> None:
    timers: dict[object, Callable[[], float]] = {}
    for cache, flash in MODES:
        offload = Offload(cache_type=cache)
        with attending(flash):
            ours, theirs = (
                open_slot(Model(path, offload=offload, own_kernel=own), tokens + 1, cores())
                for own in (True, False)
            )
        ours.feed(np.random.default_rng(0).integers(ours.model.vocab_size, size=tokens).tolist())
        copy_cache(ours, theirs)
        timers["ours", cache, flash] = partial(one_token, ours, tokens)
        timers["llama.cpp", cache, flash] = partial(one_token, theirs, tokens)
    median = medians(timers, rounds)
    rows = {}
    for cache, flash in MODES:
        ours_took = median["ours", cache, flash]
        stock = min(median["llama.cpp", *mode] for mode in MODES if mode[0] == cache)
        row = {
            "ms": 1000 * ours_took,
            "llama.cpp's ms": 1000 * stock,
            "speed-up": stock / ours_took,
        }
        rows[cache if flash else f"{cache}, without flash attention"] = row
    conclude(rows, {f"{name}: no slower": row["speed-up"] >= 1 for name, row in rows.items()})


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
