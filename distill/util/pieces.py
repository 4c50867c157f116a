"""Spreads work on a large matrix over the cores."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from distill.util.machine import cores

_PIECE = 1 << 19  # weights, few enough to stay in a core's cache


def in_pieces(rows: int, width: int, work: Callable[[slice], None]) -> None:
    """Calls `work` on slices of the rows. It gains only if `work` lets go of the GIL."""
    step = max(_PIECE // max(width, 1), 1)
    if rows <= step:
        return work(slice(0, rows))
    with ThreadPoolExecutor(cores()) as pool:
        list(pool.map(work, (slice(start, start + step) for start in range(0, rows, step))))
