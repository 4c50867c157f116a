"""The time to a model's first token, and the memory that it then holds, beside the stock class's.

Each load is a new process, with the file in the system's cache and the kernel already built.
One more has an empty cache of ours, to time the kernel's compiling.

Usage: python -m benchmarks.loading GGUF...
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import conclude

ROUNDS = 5

_LOAD = """
import sys, time, psutil
from {module} import Llama
began = time.perf_counter()
llama = Llama(sys.argv[1], n_ctx=2048, verbose=False)
llama.eval([1] * 8)
print(time.perf_counter() - began, psutil.Process().memory_info().rss / 2**20)
"""


def load(module: str, path: Path, **variables: str) -> list[float]:
    command = [sys.executable, "-c", _LOAD.format(module=module), str(path)]
    said = subprocess.check_output(command, env=os.environ | variables, text=True)
    return [float(word) for word in said.split()]


def compare(path: Path) -> dict[str, Any]:
    rounds = [[load(module, path) for module in ("distill", "llama_cpp")] for _ in range(ROUNDS)]
    ours, stock = np.median(rounds, 0).tolist()
    with tempfile.TemporaryDirectory() as empty:
        compiling = load("distill", path, DISTILL_CACHE=empty)[0] - ours[0]
    return {"seconds of compiling": compiling} | {
        unit: {"ours": ours[n], "stock": stock[n], "ratio": ours[n] / stock[n]}
        for n, unit in enumerate(("seconds", "MiB"))
    }


def main(*models: Path) -> None:
    figures = {path.name: compare(path) for path in models}
    targets = {
        f"{name}: {unit} within {most}x": row[unit]["ratio"] <= most
        for name, row in figures.items()
        for unit, most in (("seconds", 2), ("MiB", 1.15))
    }
    targets |= {
        f"{n}: compiles in 20 s": row["seconds of compiling"] <= 20 for n, row in figures.items()
    }
    conclude(figures, targets)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
