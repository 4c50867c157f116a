"""Training starts and resumes as soon on a large store as on a small one, in as little memory.

Each store links a real run's shards over and over. A head then trains on it, under a limit of 256
open files. The time is from the start of a process that resumes the run, to its first step.

Usage: python -m benchmarks.store TARGET RUN SCRATCH
"""

import resource
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil

import distill
from benchmarks.common import conclude
from distill.formats.rundir import CHECKPOINT, run_text
from distill.methods import METHODS
from distill.train.trainer import Trainer

SMALL, LARGE = 1_000_000, 100_000_000  # tokens
METHOD = "eagle3"
STEPS = 8
MOST_SECONDS = 20
MOST_GROWTH = 300e6  # bytes


def fill(source: Path, store: Path, tokens: int) -> int:
    store.mkdir(parents=True)
    shutil.copy(source / "run.json", store)
    text, cache = run_text(source), run_text(store)
    cache.folder.mkdir(exist_ok=True)
    cache.adopt(text, [*range(len(text.shards))] * max(round(tokens / text.written), 1), "teacher")
    return cache.written


def first_step(target: str, options: dict[str, Any]) -> dict[str, float]:
    """It leaves a checkpoint at 90% of the schedule."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    step, starts = Trainer._step, list[float]()

    def timed(trainer: Trainer, *rest: Any) -> Any:
        starts.append(time.time() - psutil.Process().create_time())
        if len(starts) <= STEPS:
            return step(trainer, *rest)
        state = trainer._state
        state.done = 0.9
        state.tokens = round(state.done * METHODS[METHOD].passes * trainer._stream.rows)
        state.step = state.tokens // trainer._batch_tokens
        trainer._save(options["out"] / CHECKPOINT)
        raise KeyboardInterrupt

    Trainer._step = timed  # type: ignore[method-assign, assignment]
    with suppress(KeyboardInterrupt):
        distill.run(target, **options)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"seconds": starts[0], "peak bytes": peak}


def measure(target: str, source: Path, folder: Path, tokens: int) -> dict[str, dict[str, float]]:
    options: dict[str, Any] = {"method": METHOD, "quant": "Q8_0", "out": folder / "run"}
    options |= {"data": [folder / "store"], "tokens": fill(source, folder / "store", tokens)}
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        fresh.submit(distill.run, target, **options, until="prune").result()
        return {at: fresh.submit(first_step, target, options).result() for at in ("start", "90%")}


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    target, source, scratch = sys.argv[1:]
    small, large = (measure(target, Path(source), Path(scratch, str(n)), n) for n in (SMALL, LARGE))
    targets = {}
    for at, own in large.items():
        targets[f"{at}: {MOST_SECONDS} s"] = own["seconds"] <= MOST_SECONDS
        targets[f"{at}: flat memory"] = own["peak bytes"] - small[at]["peak bytes"] <= MOST_GROWTH
    conclude({"1M tokens": small, "100M tokens": large}, targets)
