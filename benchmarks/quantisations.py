"""Our kernel's speed over llama.cpp's code, for each type of weights, on a small stand-in model.

Usage: python -m benchmarks.quantisations [TYPE...]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from gguf import GGUFReader

from benchmarks.common import conclude
from benchmarks.passes import contenders_for
from distill.families.llama import LLAMA
from distill.families.shape import Shape
from distill.llamacpp import Model
from distill.planner.stand_in import stand_in

TYPES = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "MXFP4", "F16", "F32"),
)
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
ROUNDS = 5


def speed_ups(path: Path) -> dict[int | str, float]:
    contenders = list(contenders_for(Model(path)).values())
    found = {}
    for work in contenders[0]:
        seconds = np.median([[passes[work]() for passes in contenders] for _ in range(ROUNDS)], 0)
        found[work] = round(float(seconds[1:].min() / seconds[0]), 2)
    return found


def main(*types: str) -> None:
    figures = {}
    for name in types or TYPES:
        with tempfile.TemporaryDirectory() as scratch:
            path = stand_in(LLAMA, SHAPE, name, Path(scratch))
            for tensor in GGUFReader(path, "r+").tensors:
                tensor.data.view(np.uint8)[:] = 0x21  # In MXFP4, zeros would be slow denormals.
            figures[name] = speed_ups(path)
    conclude(figures, {f"{n}: never slower": min(row.values()) >= 1 for n, row in figures.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
