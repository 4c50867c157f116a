"""Every released name, argument, flag, route and JSON key is still there."""

import tarfile
from pathlib import Path

from tests.release import record

RELEASE = Path(__file__).parents[1] / "stored/release-3"


def test_nothing_that_was_released_is_gone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(RELEASE / "runs.tar.xz") as archive:
        archive.extractall(filter="data")
    released = (RELEASE / "interface.txt").read_text().splitlines()
    assert sorted(set(released) - set(record.interface())) == []
