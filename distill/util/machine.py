"""Finds what this machine has."""

import ctypes
import os
import platform
import shutil
from functools import cache
from pathlib import Path

import psutil

from distill.util import cgroups
from distill.util.core_kinds import performance_cores
from distill.util.errors import DistillError
from distill.util.units import show_bytes


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def cores() -> int:
    """Counts the performance cores that we may use. Hyperthreads slow matrix kernels down."""
    allowed = frozenset(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    return max(int(min(_physical_cores(allowed), cgroups.cpu_quota())), 1)


@cache  # It reads files for every CPU. Only the affinity and the quota change while we run.
def _physical_cores(allowed: frozenset[int] | None) -> int:
    physical = performance_cores(allowed) or psutil.cpu_count(logical=False) or 1
    return min(physical, len(allowed)) if allowed else physical


def describe() -> str:
    name = platform.processor() or platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():
        lines = [line for line in info.read_text().splitlines() if line.startswith("model name")]
        name = lines[0].partition(":")[2].strip() if lines else name
    return f"{name}, {cores()} cores"


def free_memory() -> int:
    return int(min(psutil.virtual_memory().available, cgroups.memory_left()))


def free_disk(path: Path) -> int:
    folder = next(
        parent for parent in (path.absolute(), *path.absolute().parents) if parent.exists()
    )
    return shutil.disk_usage(folder).free


def lacking(needed: int, free: int, what: str) -> str | None:
    words = f"needs about {show_bytes(needed)} of {what}; {show_bytes(free)} is free"
    return words if needed > free else None


def require_memory(needed: int, job: str, way_out: str) -> None:
    if reason := lacking(needed, free_memory(), "memory"):
        raise DistillError(f"{job} {reason}. {way_out}")


def require_disk(needed: int, path: Path) -> None:
    if reason := lacking(needed, free_disk(path), "disk"):
        raise DistillError(f"{path} {reason}. Free some space, or write to another disk.")


def trim_heap() -> None:
    """Hands freed memory back, which glibc otherwise keeps from one stage to the next."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class StealMeter:
    """Measures the share of CPU time that a virtual machine's host took since this was made."""

    def __init__(self) -> None:
        self._start = psutil.cpu_times()

    def share(self) -> float:
        now = psutil.cpu_times()
        stolen = getattr(now, "steal", 0.0) - getattr(self._start, "steal", 0.0)
        return float(stolen / max(sum(now) - sum(self._start), 0.5))
