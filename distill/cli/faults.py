"""Puts a fault of the machine in words, with its cause and its fix."""

import errno
import os
import re
from pathlib import Path

from distill.util.errors import DistillError
from distill.util.files import cache_home

_ALLOCATION = re.compile(r"can't allocate memory|out of memory|bad_alloc|cannot allocate", re.I)


def explain(error: Exception) -> str | None:
    """Gives None for a fault of our own, whose traceback should be seen."""
    if isinstance(error, DistillError):
        return str(error)
    if isinstance(error, MemoryError) or _ALLOCATION.search(str(error)):
        detail = str(error).partition("\n")[0] or "an allocation failed"
        return (
            f"there is not enough memory ({detail}). "
            "Close other programs, or lower --context or --size, then repeat."
        )
    if isinstance(error, UnicodeEncodeError) and "surrogates" in error.reason:
        return f"a name is not valid UTF-8: {error.object[:300]}. Rename it, then repeat."
    if not isinstance(error, OSError):
        return None
    name = os.fsdecode(error.filename) if isinstance(error.filename, str | bytes | Path) else ""
    cache = cache_home().absolute()
    path = Path(name).absolute()
    in_cache = name and (path.is_relative_to(cache) or cache.is_relative_to(path))
    move = f" The cache is {cache}; $DISTILL_CACHE moves it." if in_cache else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"the disk is full ({error}). Make more free disk space, then repeat.{move}"
    return f"{error}. Check the path, its permissions and the free disk, then repeat.{move}"
