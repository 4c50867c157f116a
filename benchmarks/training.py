"""Times a training step, as a share of torch's matmul rate at the precision that it trains in.

It trains each run's untrained draft on that run's text, with checks and saving left out. Only the
FLOPs that the model needs are counted: none for padding, recomputing or the optimiser.

Usage: python -m benchmarks.training RUN...   (each made with: distill run ... --until prune)
"""

import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.common import conclude
from distill.compute.device import matmul_rate, open_device
from distill.formats.cache import Cache
from distill.formats.rundir import stored_run
from distill.formats.samples import opening_of
from distill.formats.states import StateFile
from distill.llamacpp import place
from distill.methods import METHODS
from distill.methods.head import HeadMethod
from distill.models.weights import Weights
from distill.train.stream import Stream
from distill.train.trainer import Judges, Trainer

ROUNDS = 5
STEPS = 6  # in a round
WARM_UP = 4  # steps


def trainer_of(run: Path, device: torch.device) -> Trainer:
    state = stored_run(run)
    method = METHODS[state.settings.method]
    shape = Weights(run / "untrained", head=method.family).shape
    learner = method.learner(
        run / "untrained", device, shape.layers // 2 * (method.name == "align")
    )
    states = None
    if isinstance(method, HeadMethod):  # They must all be kept, or reading them would be timed.
        key = next(run.glob("cache/states-*.bin")).stem.removeprefix("states-")
        states = StateFile(run / "cache", key, shape.features, 0)
    samples, _ = Cache(run / "cache", state.cache_key, states).split(
        lambda _: sys.exit("No states.")
    )
    stream = Stream(samples, opening_of(samples), learner.context, seed=0)
    return Trainer(learner, stream, Judges([], []), method.recipe, seed=0)


def measure(run: Path, device: torch.device) -> dict[str, Any]:
    """The matmul rate is timed beside each round, since a shared machine's speed drifts."""
    trainer = trainer_of(run, device)
    state = trainer._state
    steps = trainer._stream.steps(trainer._learner.batch_tokens)

    def train(count: int) -> tuple[float, float]:
        flops, tokens, began = state.flops, state.tokens, time.perf_counter()
        trainer._read_back([trainer._step(next(steps), 1e-4) for _ in range(count)])
        seconds = time.perf_counter() - began
        return (state.flops - flops) / seconds, (state.tokens - tokens) / seconds

    train(WARM_UP)
    rounds = [(matmul_rate(device), *train(STEPS)) for _ in range(ROUNDS)]
    shares = sorted(flops / peak for peak, flops, _ in rounds)
    peak, flops, tokens = map(median, zip(*rounds, strict=True))
    return {
        "precision": str(trainer._learner.dtype),
        "matmul_gflops": round(peak / 1e9),
        "step_gflops": round(flops / 1e9),
        "tokens_per_second": round(tokens),
        "share": round(median(shares), 3),
        "share_range": [round(shares[0], 3), round(shares[-1], 3)],
    }


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    device = open_device(place())
    figures = {run: measure(Path(run), device) for run in sys.argv[1:]}
    conclude(figures, {f"{run}: 0.5": own["share"] >= 0.5 for run, own in figures.items()})
