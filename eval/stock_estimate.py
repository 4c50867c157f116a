"""Estimates a draft's speed in stock llama-server, whose batches can cost more than ours."""

from time import perf_counter

import numpy as np

from distill.decode.drafters.trimmed import is_trimmed
from distill.decode.timing import warm_up
from distill.llamacpp import Model, open_plain
from distill.methods.head import Draft

LONGEST = 7

_TIMINGS = 3
_REREADS = 1.5  # llama-server also runs a head over every batch that it verifies


def batch_seconds(model: Model, threads: int, largest: int) -> list[float]:
    """Times each number of tokens from 1, on llama.cpp's own kernels."""
    if model.store or is_trimmed(model.file, model.gpu_layers):  # llama-server runs all of a head
        model = Model(model.file.parts[0], offload=model.offload, own_kernel=False)
    context = open_plain(model, largest, threads)

    def timed(tokens: int) -> float:
        context.rewind(0)
        batch = list(range(tokens))  # Equal tokens would share their experts.
        warm_up(context, batch)
        began = perf_counter()
        context.feed(batch, tokens)
        return perf_counter() - began

    rounds = [[timed(size + 1) for size in range(context.size)] for _ in range(_TIMINGS)]
    return np.min(rounds, 0).tolist()


def draft_seconds(draft: Draft, threads: int, head_pass: float) -> float:
    """Times one guess. A head can't run alone, so `head_pass` gives its time in our decoder."""
    if not isinstance(draft, Model) or draft.is_head:
        return _REREADS * head_pass
    return batch_seconds(draft, threads, 1)[0]
