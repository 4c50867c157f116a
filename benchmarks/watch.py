"""Runs a command, and records the memory and the disk that it takes. Linux only."""

import os
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from distill.machine import StealMeter

GIB = 2**30


@dataclass(frozen=True)
class Usage:
    seconds: float
    memory: int  # the peak of resident pages, mapped files' included
    disk: int  # the most by which free space fell, so nothing else may be writing
    steal: float

    def figures(self) -> dict[str, float]:
        sizes = {"memory GiB": self.memory / GIB, "disk GiB": self.disk / GIB}
        return {"seconds": self.seconds, **sizes, "steal": self.steal}


def watched(
    command: Sequence[object],
    folder: Path,
    cap: int | None = None,
    seen: Callable[[int, int], None] = lambda memory, disk: None,
) -> Usage:
    """Kills it if it passes `cap` bytes of memory. `seen` gets each sample."""
    free, disk = shutil.disk_usage(folder).free, 0
    meter, began = StealMeter(), time.monotonic()
    child = subprocess.Popen(list(map(str, command)), stdout=2)
    process = psutil.Process(child.pid)
    while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
        memory, used = process.memory_info().rss, free - shutil.disk_usage(folder).free
        if cap and memory > cap:
            process.kill()
        disk = max(disk, used)
        seen(memory, used)
        time.sleep(0.1)
    child.returncode, peak = os.waitstatus_to_exitcode(ended[1]), ended[2].ru_maxrss * 1024
    if child.returncode:
        raise SystemExit(f"{command} ended with {child.returncode}, at {peak / GIB:.1f} GiB.")
    return Usage(time.monotonic() - began, peak, disk, meter.share())
