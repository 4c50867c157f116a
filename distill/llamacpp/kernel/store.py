"""Keeps a model's quantised matrices in the kernel's layout, each from when it is first used."""

import ctypes
import mmap
import os
from collections.abc import Callable
from math import ceil
from threading import Lock

import numpy as np

from distill.kernel.kinds import KINDS
from distill.llamacpp.bindings.ggml import RawTensor, function

# Matrices lie side by side in large arrays, for which numpy asks the system for huge pages.
_SLAB = 1 << 27
_ALIGNMENT = 128


class Store:
    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._lock = Lock()
        self._packed: dict[tuple[object, ...], np.ndarray] = {}
        self._free = np.empty(0, np.uint8)

    def panels(self, weights: RawTensor, pack: Callable[[int], None]) -> int:
        """Gives the address of its copy. `pack` writes one there, if there is none yet."""
        key = weights.name, weights.type, *weights.ne
        with self._lock:
            if (panels := self._packed.get(key)) is None:
                height = KINDS[self.kind].rows
                rows = ceil(weights.ne[1] / height) * height * weights.ne[2]
                panels = self._claim(rows * weights.nb[1])
                pack(panels.ctypes.data)
                self._packed[key] = panels
        _release(weights, panels)
        return panels.ctypes.data

    def _claim(self, size: int) -> np.ndarray:
        if size > len(self._free):
            self._free = aligned(max(size, _SLAB))
        claimed = self._free[:size]
        self._free = self._free[ceil(size / _ALIGNMENT) * _ALIGNMENT :]
        return claimed


def aligned(size: int) -> np.ndarray:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


def _release(weights: RawTensor, panels: np.ndarray) -> None:
    """The file's pages stop counting as ours. They come back if anything reads them.

    Windows has no such advice, and takes them back only when it needs them.
    """
    name = weights.buffer and function("ggml_backend_buffer_name")(weights.buffer)
    start = weights.data + -weights.data % mmap.PAGESIZE
    size = (weights.data + weights.nb[3] - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if name != b"CPU_Mapped" or size <= 0 or os.name != "posix":
        return
    system, pages = ctypes.CDLL(None), (ctypes.c_void_p(start), ctypes.c_size_t(size))
    system.madvise(*pages, mmap.MADV_RANDOM)  # Otherwise reading a neighbour would map them again.
    if system.madvise(*pages, mmap.MADV_DONTNEED):  # The user had them locked.
        system.munlock(*pages)
        system.madvise(*pages, mmap.MADV_DONTNEED)
        system.mlock(ctypes.c_void_p(panels.ctypes.data), ctypes.c_size_t(len(panels)))
