"""Counts performance cores. With an efficiency core, every barrier would wait for its thread."""

import ctypes
import struct
import sys
from collections.abc import Collection
from pathlib import Path

_DEVICES = Path("/sys/devices")
_SLOW = 0.6  # An ARM core with less of the fastest one's capacity is an efficiency core.


def performance_cores(allowed: Collection[int] | None) -> int:
    """Gives zero if it can't tell, or if we may use none. Linux counts only `allowed` CPUs."""
    if sys.platform == "darwin":
        return _on_macos()
    if sys.platform == "win32":
        return _on_windows()
    return on_linux(_DEVICES, allowed or ())


def on_linux(devices: Path, allowed: Collection[int]) -> int:
    folders = {number: devices / f"system/cpu/cpu{number}" for number in allowed}
    if atoms := _text(devices / "cpu_atom/cpus"):  # Intel lists its efficiency cores here.
        ends = ([*map(int, run.split("-"))] for run in atoms.split(","))
        slow = {number for run in ends for number in range(run[0], run[-1] + 1)}
    else:
        capacities = {n: int(_text(path / "cpu_capacity") or 0) for n, path in folders.items()}
        slow = {n for n, own in capacities.items() if own < _SLOW * max(capacities.values())}
    if not slow:
        return 0
    fast = (path for number, path in folders.items() if number not in slow)
    return len({_text(path / "topology/thread_siblings_list") or path for path in fast})


def _text(path: Path) -> str:
    return path.read_text().strip() if path.exists() else ""


def _on_macos() -> int:
    count, size = ctypes.c_int(), ctypes.c_size_t(4)
    name = b"hw.perflevel0.physicalcpu"
    ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(count), ctypes.byref(size), None, None)
    return count.value


def _on_windows() -> int:
    ask, size = ctypes.CDLL("kernel32").GetSystemCpuSetInformation, ctypes.c_ulong()
    ask(None, 0, ctypes.byref(size), None, 0)
    records = ctypes.create_string_buffer(size.value)
    return in_cpu_sets(records.raw) if ask(records, size, ctypes.byref(size), None, 0) else 0


def in_cpu_sets(records: bytes) -> int:
    """Reads Windows's SYSTEM_CPU_SET_INFORMATION. The fastest cores have the highest class."""
    classes, at = {}, 0
    while at < len(records):
        size, group, core, efficiency_class = struct.unpack_from("<I8xHxB2xB", records, at)
        classes[group, core] = efficiency_class
        at += size
    return list(classes.values()).count(max(classes.values(), default=0))
