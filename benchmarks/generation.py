"""Batched generation against one-sequence decoding, on the same engine and on llama.cpp.

One-sequence decoding is timed in short bursts spread through a full wave, so all three see the same
machine.

Usage: python -m benchmarks.generation RUN_FOLDER
"""

import copy
import sys
import time
from pathlib import Path
from random import Random

import numpy as np

from benchmarks.common import TEACHER, conclude
from distill.compute.device import open_device
from distill.generate.engines import LlamaCppEngine, TorchEngine
from distill.generate.scripts import SelfPrompter
from distill.generate.wave import write_wave
from distill.llamacpp import Model
from distill.llamacpp.template import Template
from distill.models.locating import locate
from distill.models.weights import Weights
from distill.util.machine import Placement, StealMeter, cores

SEQUENCES, LENGTH, BURST = 120, 352, 4


def main(run: Path) -> None:
    target = Model(run / "target.gguf")
    engine = TorchEngine(Weights(locate(TEACHER)), open_device(Placement()))
    singles = {"same engine": copy.copy(engine), "llama.cpp": LlamaCppEngine(target, cores())}
    prompter, rng = SelfPrompter(Template(target)), Random(0)
    for single in singles.values():
        single.start(list(range(24)), 1, 2 * LENGTH)
    seconds, steps = dict.fromkeys(singles, 0.0), 0

    def time_singles(_: int) -> bool:
        nonlocal steps
        steps += 1
        for name, single in singles.items() if steps % BURST == 0 else ():
            began = time.perf_counter()
            for token in range(BURST):
                single.step([[100 + token]])
            seconds[name] += time.perf_counter() - began
        return True

    scripts = [prompter.script(rng) for _ in range(SEQUENCES)]
    meter, began = StealMeter(), time.perf_counter()
    samples = write_wave(
        engine, scripts, LENGTH, target.end_tokens, np.random.default_rng(0), time_singles
    )
    elapsed = time.perf_counter() - began - sum(seconds.values())
    batched = sum(int(np.count_nonzero(sample["role"])) for sample in samples) / elapsed
    rates = {name: steps // BURST * BURST / spent for name, spent in seconds.items()}
    conclude(
        {"engine": engine.name, "batched": batched, "one sequence": rates, "steal": meter.share()},
        {f"5x one sequence on {name}": batched >= 5 * rate for name, rate in rates.items()},
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
