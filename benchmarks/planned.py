"""A run's memory, disk and time, beside what its plan said. Fetch its models first.

Usage: python -m benchmarks.planned NEW_RUN_FOLDER [options of distill run]
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.common import conclude
from benchmarks.watch import GIB, watched
from distill.formats.rundir import STAGES, stored_run
from distill.util.files import read_json


def against_its_plan(
    run: Path, options: Sequence[object]
) -> tuple[dict[str, Any], dict[str, bool]]:
    """Figures are pairs: planned, then measured. Converting is counted with generating."""
    if run.exists():
        sys.exit(f"{run} exists, and a resumed run can't be timed. Give a new folder.")
    peaks = dict.fromkeys(STAGES, (0, 0))

    def seen(memory: int, disk: int) -> None:
        if (run / "run.json").exists() and (state := stored_run(run)):
            stage = STAGES[min(len(state["stages"]), len(STAGES) - 1)]
            peaks[stage] = max(peaks[stage][0], memory), max(peaks[stage][1], disk)

    command = [sys.executable, "-m", "distill", "run", *options, "--out", run]
    usage, state = watched(command, run.parent, seen=seen), read_json(run / "run.json")

    def pairs(planned: list[dict[str, Any]], memory: int, disk: int, seconds: float) -> dict:
        return {
            "memory GiB": [max(stage["memory_bytes"] for stage in planned) / GIB, memory / GIB],
            "disk GiB": [max(stage["disk_bytes"] for stage in planned) / GIB, disk / GIB],
            "seconds": [sum(stage["seconds"] for stage in planned), seconds],
        }

    stages = {}
    for name, done in state["stages"].items():
        names = {name, "convert"} if name == "generate" else {name}
        planned = [stage for stage in state["plan"]["stages"] if stage["stage"] in names]
        stages[name] = pairs(planned, *peaks[name], done["seconds"])
    whole = pairs([state["plan"]], usage.memory, usage.disk, usage.seconds)
    memory, disk, seconds = (planned / measured for planned, measured in whole.values())
    return {"stages": stages, **whole, "steal": usage.steal}, {
        "memory within 25%": abs(memory - 1) <= 0.25,
        "disk within 25%": abs(disk - 1) <= 0.25,
        "time within a factor of 1.5": 1 / 1.5 <= seconds <= 1.5,
    }


if __name__ == "__main__":
    conclude(*against_its_plan(Path(sys.argv[1]).absolute(), sys.argv[2:]))
