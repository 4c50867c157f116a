import ctypes

import psutil
import pytest

from distill.util import cgroups, core_kinds, machine

VERSION_2 = {
    "self": "0::/job/step\n",
    "job/step/cpu.max": "max 100000",
    "job/step/memory.max": "max",
    "job/cpu.max": "150000 100000",
    "job/memory.max": "1000",
    "job/memory.current": "700",
    "job/memory.stat": "anon 400\nactive_file 100\ninactive_file 200",
}
VERSION_1 = {
    "self": "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n",
    "cpu/cpu.cfs_quota_us": "50000",
    "cpu/cpu.cfs_period_us": "100000",
    "memory/memory.limit_in_bytes": "1000",
    "memory/memory.usage_in_bytes": "700",
    "memory/memory.stat": "inactive_file 1\ntotal_active_file 100\ntotal_inactive_file 200",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_a_containers_limits_hold(tmp_path, monkeypatch, files):
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(core_kinds, "_DEVICES", tmp_path)
    monkeypatch.setattr(machine, "_physical_cores", machine._physical_cores.__wrapped__)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    assert machine.cores() == 8 and machine.free_memory() > 1000
    write_all(tmp_path, files)
    assert (machine.cores(), machine.free_memory()) == (1, 600)


def write_all(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(str(text))


def test_intels_efficiency_cores_and_hyperthreads_are_left_out(tmp_path):
    siblings = ["0-1", "0-1", "2-3", "2-3", "4", "5", "6", "7"]
    files = {f"system/cpu/cpu{n}/topology/thread_siblings_list": s for n, s in enumerate(siblings)}
    write_all(tmp_path, files)
    assert core_kinds.on_linux(tmp_path, range(8)) == 0
    write_all(tmp_path, {"cpu_atom/cpus": "4-6,7"})
    counts = [core_kinds.on_linux(tmp_path, allowed) for allowed in (range(8), [1, 5], [4, 5])]
    assert counts == [2, 1, 0]


def test_arms_little_cores_are_left_out_and_its_middle_ones_are_not(tmp_path):
    capacities = [380, 380, 380, 380, 820, 820, 820, 1024]
    write_all(tmp_path, {f"system/cpu/cpu{n}/cpu_capacity": c for n, c in enumerate(capacities)})
    assert core_kinds.on_linux(tmp_path, range(8)) == 4


def test_windows_lists_each_thread_with_its_cores_class():
    class CpuSet(ctypes.Structure):
        _fields_ = (
            *((name, ctypes.c_uint32) for name in ("size", "type", "id")),
            ("group", ctypes.c_uint16),
            *((name, ctypes.c_uint8) for name in ("thread", "core", "cache", "node", "kind")),
            ("tag", ctypes.c_uint64),
        )

    threads = [(0, 1), (0, 1), (2, 1), (2, 1), (4, 0), (5, 0), (6, 0)]
    records = (
        CpuSet(32, 0, 256 + n, 0, n, core, 9, 9, kind) for n, (core, kind) in enumerate(threads)
    )
    assert core_kinds.in_cpu_sets(b"".join(map(bytes, records))) == 2
