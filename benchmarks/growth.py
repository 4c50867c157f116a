"""Ten times the data, and ten times the tokens: about ten times the time, in about the same memory.

The teacher is tiny and random, so that what grows is not hidden behind a model's fixed cost.

Usage: python -m benchmarks.growth SCRATCH
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.common import conclude
from benchmarks.watch import watched
from distill.util.files import read_json
from tests import tiny

ROWS, TOKENS = 50_000, 40_000


def measured(scratch: Path, name: str, *options: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "distill", "run", "--teacher", scratch / "teacher"]
    usage = watched([*command, "--size", "50%", "--out", scratch / name, *options], scratch)
    stages = read_json(scratch / name / "run.json")["stages"]
    return usage.figures() | {"stages": {stage: done["seconds"] for stage, done in stages.items()}}


def main(scratch: Path) -> None:
    tiny.make(scratch / "teacher")
    short = ["--tokens", "2k", "--until", "generate"]
    measured(scratch, "warm", *short)
    figures = {"no data": measured(scratch, "none", *short)}
    for times in (1, 10):
        with (data := scratch / "data.jsonl").open("w") as file:
            for number in range(times * ROWS):
                turn = {"role": "user", "content": f"{number}: {tiny.TEXT[number % 999 :][:300]}"}
                print(json.dumps({"body": {"messages": [turn]}}), file=file)
        figures[f"rows x{times}"] = measured(scratch, f"rows{times}", *short, "--data", data)
        sized = ["--tokens", times * TOKENS, "--until", "train"]
        figures[f"tokens x{times}"] = measured(scratch, f"tokens{times}", *sized)
    targets, start_up = {}, figures["no data"]["seconds"]
    for what in ("rows", "tokens"):
        small, large = figures[f"{what} x1"], figures[f"{what} x10"]
        time = (large["seconds"] - start_up) / (small["seconds"] - start_up)
        memory = large["memory GiB"] / small["memory GiB"]
        figures[f"ten times the {what}"] = {"time, less start-up": time, "memory": memory}
        targets |= {
            f"{what}: time within 13x": time < 13,
            f"{what}: memory within 1.25x": memory < 1.25,
        }
    conclude(figures, targets)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as made:
        main(Path(made))
