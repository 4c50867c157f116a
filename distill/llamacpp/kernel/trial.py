"""On a kind of CPU that we have not timed, races the kernel with llama.cpp's own code, once.

The race runs in a process of its own, so that a kernel that can't run there ends nothing else.
"""

import os
import subprocess
import sys
from contextlib import suppress
from functools import cache

from distill.kernel import building
from distill.kernel.kinds import SWITCH
from distill.llamacpp.bindings.library import library_fingerprint
from distill.util import machine
from distill.util.errors import DistillError
from distill.util.files import digest, read_json, write_json
from distill.util.progress import note


def is_timed(kind: str) -> bool:
    """Says whether our benchmarks have shown it to be faster on such a machine."""
    return sys.platform == "linux" and kind != "neon" and "amx-int8" not in building.host_features()


@cache
def speedup(kind: str) -> float:
    """Gives the kernel's speed over llama.cpp's, or zero if it did not run."""
    key = digest(kind, machine.describe(), library_fingerprint())
    path = building.folder() / f"trial-{key}.json"
    with suppress(OSError, DistillError, KeyError):
        return read_json(path)["speedup"]
    note("Timing our kernel beside llama.cpp's own code on this CPU, once.")
    command = [sys.executable, "-m", "distill.llamacpp.race"]
    done = subprocess.run(
        command, env=os.environ | {SWITCH: kind}, capture_output=True, check=False
    )
    if done.returncode:
        return 0
    found = float(done.stdout)
    with suppress(OSError):
        write_json(path, {"speedup": found})
    return found
