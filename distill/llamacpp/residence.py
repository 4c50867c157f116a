"""Keeps a loaded model from depending on its file, which someone may write over.

A mapped file's new bytes would become the weights, and reading past its new end is a SIGBUS.
"""

import ctypes
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import llama_cpp

from distill.formats.gguf_file import GGUFFile, Tensor
from distill.llamacpp import kernel
from distill.llamacpp.bindings import ggml
from distill.llamacpp.bindings.library import symbol
from distill.llamacpp.devices.offload import overrides
from distill.util.errors import FileChanged
from distill.util.machine import free_memory

_MAPPED = (
    llama_cpp.LLAMA_LOAD_MODE_AUTO,
    llama_cpp.LLAMA_LOAD_MODE_MMAP,
    llama_cpp.LLAMA_LOAD_MODE_MMAP_MLOCK,
)
_BufferType = ctypes.c_void_p * 11  # mirrors `struct ggml_backend_buffer_type`


def maps_file(params: llama_cpp.llama_model_params) -> bool:
    return params.load_mode in _MAPPED


def read_whole(params: llama_cpp.llama_model_params, file: GGUFFile) -> None:
    """Has llama.cpp read the model into memory, unless it is larger than that."""
    if sum(part.stat().st_size for part in file.parts) <= free_memory():
        params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE


def read_unpacked(params: llama_cpp.llama_model_params, file: GGUFFile) -> None:
    """Has llama.cpp read into memory the tensors of which our kernel makes no copy."""
    names = (name for name, tensor in file.tensors.items() if not kernel.packs(name, tensor))
    patterns = {re.sub(r"\d+", r"\\d+", re.escape(name)) for name in names}
    pattern = f"^({'|'.join(sorted(patterns))})$"
    params.tensor_buft_overrides = overrides(pattern, ctypes.addressof(_unmapped()))


def in_memory(tensor: Tensor) -> Tensor:
    return Tensor(tensor.dims, tensor.type, tensor.copy())


class Watch:
    """Notices a write to files that are still mapped. One that is moved or deleted stays whole."""

    def __init__(self, parts: Sequence[Path] = ()) -> None:
        self._seen = {part: part.stat() for part in parts}

    def require_unchanged(self) -> None:
        for part, then in self._seen.items():
            with suppress(OSError):
                now = part.stat()
                written = (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)
                if written and now.st_ino == then.st_ino:
                    raise FileChanged(
                        f"{part.name} was written over after it was loaded. Start again, to load "
                        "it afresh. To replace a model that is in use, move a new file over it."
                    )


@cache
def _unmapped() -> "ctypes.Array[ctypes.c_void_p]":
    """Gives a twin of the CPU's buffer type, since llama.cpp maps files only into the original."""
    original = _BufferType.from_address(ggml.function("ggml_backend_cpu_buffer_type")())
    twin = _BufferType.from_buffer_copy(original)
    # Types of one name share a buffer. Any function that returns another text can give the name.
    twin[0] = ctypes.cast(symbol("ggml_version", ctypes.c_char_p), ctypes.c_void_p).value
    return twin
