"""Prints the kernel's speed over llama.cpp's, for a short prompt and its answer."""

import sys
import tempfile
from pathlib import Path
from time import perf_counter

from gguf import GGMLQuantizationType

from distill.llamacpp import Model, Slot, open_slot
from distill.llamacpp.bindings.blank import write_blank
from distill.util.machine import cores

_WIDTH, _LAYERS = 2048, 4  # Its weights outgrow most caches.
_PASSES = 64, *[1, 4] * 8  # tokens
_ROUNDS = 4


def _seconds(slot: Slot) -> float:
    slot.rewind(0)
    began = perf_counter()
    for tokens in _PASSES:
        slot.feed([1] * tokens)
    return perf_counter() - began


def speedup() -> float:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "trial.gguf")
        write_blank(path, _WIDTH, _LAYERS, GGMLQuantizationType.Q4_K)
        models = [Model(path, own_kernel=own) for own in (True, False)]
        if not models[0].store:
            sys.exit(1)
        slots = [open_slot(model, sum(_PASSES), cores()) for model in models]
        rounds = [[_seconds(slot) for slot in slots] for _ in range(_ROUNDS)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    return theirs / ours


if __name__ == "__main__":
    print(speedup())
