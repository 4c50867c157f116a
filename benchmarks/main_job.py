"""Runs the main job, and checks its budget and its memory.

Usage: python -m benchmarks.main_job RUN_FOLDER
"""

import sys
from pathlib import Path

from benchmarks.common import TEACHER, conclude
from benchmarks.watch import GIB, watched
from distill.compute.device import matmul_rate, open_device
from distill.models.locating import locate
from distill.util.files import read_json
from distill.util.machine import Placement

BUDGET = 30 * 60


def main(folder: Path) -> None:
    if folder.exists():
        sys.exit(f"{folder} exists, and a resumed run can't be timed. Give a new folder.")
    locate(TEACHER)  # downloads are not part of the budget
    device = open_device(Placement())
    before = matmul_rate(device)
    command = ["run", "--teacher", TEACHER, "--method", "prune", "--size", "25%", "--budget", "30m"]
    folder.parent.mkdir(parents=True, exist_ok=True)
    usage = watched([sys.executable, "-m", "distill", *command, "--out", folder], folder.parent)
    seconds, peak = usage.seconds, usage.memory / GIB
    matmul = max(before, matmul_rate(device))
    training = read_json(folder / "run.json")["stages"]["train"]["flops_per_second"]
    conclude(
        {
            "seconds": seconds,
            "peak GiB": peak,
            "matmul GFLOPS": matmul / 1e9,
            "training GFLOPS": training / 1e9,
            "steal": usage.steal,
        },
        {
            "within 10% of the budget": abs(seconds / BUDGET - 1) <= 0.1,
            "under 8 GiB": peak < 8,
            "training at 40% of the matmul rate": training >= 0.4 * matmul,
        },
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
