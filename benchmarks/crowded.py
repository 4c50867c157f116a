"""The speed of each of two processes that write at once, over that of one alone.

Usage: python -m benchmarks.crowded GGUF [SECONDS]
"""

import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.common import conclude

ROUNDS = 3
LEAST = 0.3

_WRITE = """
import sys, time, distill
llama = distill.Llama(sys.argv[1], verbose=False)
llama.eval([1] * 8)
print(flush=True)
input()
tokens, began = 0, time.perf_counter()
while time.perf_counter() - began < float(sys.argv[2]):
    tokens += llama("1, 2, 3,", max_tokens=32, temperature=0)["usage"]["completion_tokens"]
print(tokens / (time.perf_counter() - began))
"""


def speeds(path: Path, seconds: float, count: int) -> list[float]:
    """All load the model first, and then start together."""
    command = [sys.executable, "-c", _WRITE, str(path), str(seconds)]
    pipe = subprocess.PIPE
    writers = [subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) for _ in range(count)]
    for writer in writers:
        assert writer.stdout
        writer.stdout.readline()
    for writer in writers:
        assert writer.stdin
        writer.stdin.write(b"\n")
    return [float(writer.communicate()[0]) for writer in writers]


def main(path: Path, seconds: float = 5) -> None:
    rounds = [[min(speeds(path, seconds, count)) for count in (1, 2)] for _ in range(ROUNDS)]
    alone, crowded = np.median(rounds, 0).tolist()
    figures = {
        "tokens a second alone": alone,
        "the slower of two": crowded,
        "ratio": crowded / alone,
    }
    conclude(figures, {f"at least {LEAST}": crowded / alone >= LEAST})


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(float, sys.argv[2:]))
