"""Unpacks what the releases wrote."""

import shutil
import tarfile
from pathlib import Path

STORED = Path(__file__).parents[1] / "stored"


def unpack(release, folder):
    """Puts a release's runs there, with the tiny models that they were made from.

    From release 4 there is `recording/` too: the answers of `teacher.gguf` to `writing.QUESTIONS`.
    """
    source = STORED / f"release-{release}"
    with tarfile.open(source / "runs.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    if (source / "recording").exists():
        shutil.copytree(source / "recording", Path(folder, "recording"))
    return Path(folder)
