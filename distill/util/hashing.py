"""Hashes all of a file as fast as its disk gives it, and says when that must be done again."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from xxhash import xxh3_128

_PART = 64 << 20  # bytes. Stored fingerprints depend on it.
_BLOCK = 1 << 20
_READERS = 4
_TICK = 3 * 10**9  # nanoseconds. FAT's clock, the coarsest, ticks every two seconds.


def hash_file(path: Path) -> str:
    starts = range(0, path.stat().st_size, _PART)
    with ThreadPoolExecutor(_READERS) as readers:
        return xxh3_128(b"".join(readers.map(partial(_hash_part, path), starts))).hexdigest()


def _hash_part(path: Path, start: int) -> bytes:
    state = xxh3_128()
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_PART // _BLOCK):
            if not (block := file.read(_BLOCK)):
                break
            state.update(block)
    return state.digest()


def stamp_of(status: os.stat_result) -> list[int] | None:
    """Gives what any later edit will change.

    A file that has just been written has no stamp, since an edit in the same tick of the clock
    would leave its times as they are.
    """
    times = [status.st_mtime_ns, status.st_ctime_ns]
    if any(abs(time.time_ns() - moment) < _TICK for moment in times):
        return None
    return [status.st_size, status.st_ino, *times]
