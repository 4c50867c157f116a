"""Reads the limits that a container or a job scheduler sets, in cgroups of version 1 or 2."""

import math
from collections.abc import Iterator
from pathlib import Path

_MOUNT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def cpu_quota() -> float:
    """Gives the cores' worth of time that we may use, or infinity."""
    quotas = [math.inf]
    for group in _groups("cpu"):
        words = _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if words and words[0].isdigit():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas)


def memory_left() -> float:
    """Gives the bytes that we may still take, or infinity. Cached files give way, so they count."""
    left = [math.inf]
    for group in _groups("memory"):
        limit = _words(group, "memory.max", "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            used = sum(map(int, _words(group, "memory.current", "memory.usage_in_bytes")))
            words = _words(group, "memory.stat")
            stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            cached = (
                stat.get(f"total_{k}", stat.get(k, 0)) for k in ("active_file", "inactive_file")
            )
            left.append(max(int(limit[0]) - used + sum(cached), 0))
    return min(left)


def _groups(controller: str) -> Iterator[Path]:
    """Gives our group and those above it, since the tightest limit holds."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            mount = _MOUNT / (controller if controllers else "")
            yield from (mount / folder for folder in (group, *group.parents))


def _words(group: Path, *names: str) -> list[str]:
    files = filter(Path.exists, (group / name for name in names))
    return [word for file in files for word in file.read_text().split()]
