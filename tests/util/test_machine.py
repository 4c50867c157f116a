import psutil
import pytest

from distill.util import cgroups, machine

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
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    assert machine.cores() == 8 and machine.free_memory() > 1000
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (machine.cores(), machine.free_memory()) == (1, 600)
