"""What a batch of each size costs a Q8_0 model, on llama.cpp's kernels and on each of ours.

Usage: python -m benchmarks.batches [MODEL]
"""

import os
import sys
import time

import numpy as np

from benchmarks.common import conclude
from distill.llamacpp import Context, Model, kernel
from distill.machine import StealMeter, cores
from distill.models import as_gguf

SIZES, CONTEXT, ROUNDS = (1, 2, 3, 4, 6, 8, 16), 128, 9


def main(name: str = "smollm2-1.7b") -> None:
    model, contexts = Model(as_gguf(name)), {}
    kernel.attends = lambda file: False  # products alone, whose logits must be llama.cpp's
    tokens = np.random.default_rng(0).integers(model.vocab_size, size=CONTEXT).tolist()
    for switch in ("off", *reversed(kernel.suitable())):
        os.environ[kernel.SWITCH] = switch
        contexts[switch] = Context(model, 2 * CONTEXT, cores())
        contexts[switch].feed(tokens)
    meter, same = StealMeter(), True
    times = np.zeros((ROUNDS, len(SIZES), len(contexts)))
    for lap, column in np.ndindex(ROUNDS, len(SIZES)):
        size, logits = SIZES[column], []
        for index, context in enumerate(contexts.values()):
            context.rewind(CONTEXT)
            began = time.perf_counter()
            logits.append(context.feed(tokens[:size], size))
            times[lap, column, index] = time.perf_counter() - began
        same &= all(np.array_equal(logits[0], other) for other in logits)
    medians = (1000 * np.median(times, 0).T).round(1).tolist()
    rows = {s: dict(zip(SIZES, ms, strict=True)) for s, ms in zip(contexts, medians, strict=True)}
    conclude({"ms": rows, "steal": meter.share()}, {"the same logits": same})


if __name__ == "__main__":
    main(*sys.argv[1:])
