"""Runs a command, and records the memory and the disk that it takes. Linux only."""

import re
import shutil
import subprocess
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from distill.util.machine import StealMeter

GIB = 2**30


@dataclass(frozen=True)
class Usage:
    seconds: float
    memory: int  # the peak of resident pages, mapped files' included
    unmapped: int  # the same without mapped files, whose pages the system can take back
    disk: int  # the most by which free space fell, so nothing else may be writing
    steal: float

    def figures(self) -> dict[str, float]:
        sizes = {"memory GiB": self.memory / GIB, "disk GiB": self.disk / GIB}
        sizes["unmapped GiB"] = self.unmapped / GIB
        return {"seconds": self.seconds, **sizes, "steal": self.steal}


def _status(pid: int) -> Counter[str]:
    """In bytes, and none once it has ended. `ru_maxrss` would count the parent's memory too."""
    sizes = re.findall(r"(\w+):\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return Counter({name: 1024 * int(size) for name, size in sizes})


def peak_memory(pid: int) -> int:
    return _status(pid)["VmHWM"]


def watched(command: Sequence[object], folder: Path, cap: int | None = None) -> Usage:
    """Kills it if it passes `cap` bytes of memory."""
    free = shutil.disk_usage(folder).free
    disk = 0
    meter = StealMeter()
    began = time.monotonic()
    child = subprocess.Popen(list(map(str, command)), stdout=2)
    peaks: Counter[str] = Counter()
    while child.poll() is None:
        now = _status(child.pid)
        used = free - shutil.disk_usage(folder).free
        if cap and now["VmRSS"] > cap:
            child.kill()
        peaks = peaks | now
        disk = max(disk, used)
        time.sleep(0.02)
    peak = peaks["VmHWM"]
    if child.returncode:
        raise SystemExit(f"{command} ended with {child.returncode}, at {peak / GIB:.1f} GiB.")
    return Usage(time.monotonic() - began, peak, peaks["RssAnon"], disk, meter.share())
