"""The machine's two limits, as a unit of the kernel: reading memory, and multiplying bytes."""

from typing import Any

from numba import int64

from distill.kernel.instructions import add_dots
from distill.kernel.language import unrolled
from distill.kernel.memory import LINE, load, local, opaque, prefetch, store
from distill.kernel.vectors import LANES, Ints, splat

_CHAINS = 12


def read_bytes(start: int, count: int) -> int:
    total = splat(Ints, 0)
    for at in range(start, start + count, LINE):
        prefetch(at + 2048)
        total += load(Ints, at)
    store(start, total)
    return count


def multiply_bytes(memory: int, rounds: int) -> int:
    """Gives how many multiply-adds it did. Each takes its own sums in, so none can be skipped."""
    dots, weights = local(Ints, _CHAINS), load(Ints, memory)
    for chain in unrolled(_CHAINS):
        dots[chain] = load(Ints, memory + LINE * chain)
    for _ in range(opaque(rounds)):
        for chain in unrolled(_CHAINS):
            dots[chain] = add_dots(dots[chain], weights, dots[chain])
    for chain in unrolled(_CHAINS):
        store(memory + LINE * chain, dots[chain])
    return rounds * _CHAINS * 4 * LANES


def entries(_: str) -> dict[Any, Any]:
    return dict.fromkeys((read_bytes, multiply_bytes), int64(int64, int64))
