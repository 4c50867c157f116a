"""Our CPU kernel for products and attention is built on first use, and is optional."""

import ctypes
import os
import sys
import weakref
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import llama_cpp

from distill.formats.gguf_file import Tensor
from distill.llamacpp.bindings.native import build
from distill.llamacpp.devices.gpus import device_list, has_accelerator
from distill.util.errors import DistillError
from distill.util.machine import free_memory
from distill.util.progress import note, note_once
from distill.util.units import show_bytes

SWITCH = "DISTILL_KERNEL"

# Each has llama.cpp's names for what it needs, and the compiler's.
_AVX2 = {"AVX2": "-mavx2", "FMA": "-mfma", "F16C": "-mf16c"}
_AVX512 = _AVX2 | {"AVX512": "-mavx512bw"}
# The best comes first. Each has its header, the floats in a vector, and its needs.
KINDS = {
    "vnni": ("avx512.h", 16, _AVX512 | {"AVX512_VNNI": "-mavx512vnni"}),
    "avx512": ("avx512.h", 16, _AVX512),
    "avx2-vnni": ("avx2.h", 8, _AVX2 | {"AVX_VNNI": "-mavxvnni"}),
    "avx2": ("avx2.h", 8, _AVX2),
}
_PACKED = {"Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS", "MXFP4"}
_PACKED |= {f"Q{bits}_K" for bits in range(2, 7)}


class Store:
    """Holds a model's weights, packed for the kernel as they are first used."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.library = library(kind)
        self.handle = _require(self.library.open_store())
        weakref.finalize(self, self.library.close_store, self.handle).atexit = False


class Workspace:
    """Holds what one context needs to run on the kernel, and must outlive its last batch."""

    def __init__(self, store: Store, threads: int) -> None:
        self.store = store
        self._handle = _require(store.library.open_workspace(store.handle, threads))
        weakref.finalize(self, store.library.close_workspace, self._handle).atexit = False

    def attach(self, params: llama_cpp.llama_context_params) -> None:
        callback = llama_cpp.ggml_backend_sched_eval_callback
        params.cb_eval = ctypes.cast(self.store.library.take_over, callback)
        params.cb_eval_user_data = ctypes.c_void_p(self._handle)

    def take_over(self, node: Any) -> None:
        """Puts one node of a graph of our own on the kernel."""
        self.store.library.take_over(node, True, self._handle)


_stores: "weakref.WeakValueDictionary[object, Store]" = weakref.WeakValueDictionary()


def store_for(parts: Sequence[Path], *, mapped: bool = True) -> Store | None:
    """Models that are open on the same files share one. None leaves them to llama.cpp's code."""
    if not (kind := in_use()):
        if (reason := obstacle()) and os.environ.get(SWITCH) != "off":
            note_once(f"Models will run slower, as our kernel {reason}.")
        return None
    stats = [part.stat() for part in parts]
    key = kind, *((s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats)
    if store := _stores.get(key):
        return store
    copies = 1 if mapped else 2  # Only a file's pages can be given back once they are packed.
    if (size := copies * sum(stat.st_size for stat in stats)) > free_memory():
        note_once(
            f"{parts[0]} will run slower, on llama.cpp's own code: our kernel needs "
            f"{show_bytes(size)} of free memory to hold it."
        )
        return None
    store = _stores[key] = Store(kind)
    return store


def packs(name: str, tensor: Tensor) -> bool:
    """Says whether the kernel reads only its own copy of a tensor, as it does of most."""
    is_matrix = name.endswith(".weight") and len(tensor.dims) > 1
    return is_matrix and tensor.type.name in _PACKED and "embd" not in name


def leave_weights_alone(params: llama_cpp.llama_model_params) -> None:
    params.use_extra_bufts = False
    params.devices = device_list()  # A GPU would abort at our operations.


def in_use() -> str | None:
    """Names the kind of kernel that new models get."""
    asked = os.environ.get(SWITCH)
    kind = next((kind for kind in suitable() if not asked or kind == asked), None)
    return kind if kind and library(kind) else None


@cache
def suitable() -> list[str]:
    """Lists the kinds that use only instructions which this llama.cpp uses too."""
    if _wrong_build():
        return []
    features = llama_cpp.llama_print_system_info().decode()
    return [kind for kind, row in KINDS.items() if all(f" {n} = 1" in features for n in row[2])]


@cache
def library(kind: str) -> Any:
    """Gives None if it can't be built."""
    sources = sorted(Path(__file__).parent.glob("*.[ch]"))
    try:
        built = build(
            sources, "-fvisibility=hidden", "-fno-schedule-insns2", "-pthread", *flags(kind)
        )
    except DistillError as cause:
        note(
            f"Models will run slower, as our kernel can't be built or loaded: {cause}. "
            f"Set $CC to a C compiler, or {SWITCH}=off to do without."
        )
        return None
    pointer = ctypes.c_void_p
    built.open_store.restype = built.open_workspace.restype = pointer
    built.close_store.argtypes = built.close_workspace.argtypes = [pointer]
    built.open_workspace.argtypes = [pointer, ctypes.c_int]
    built.take_over.argtypes = [pointer, ctypes.c_bool, pointer]
    return built


def flags(kind: str) -> list[str]:
    """Only the multiply-adds that the source asks for are fused, so all tiles round alike."""
    header, lanes, needs = KINDS[kind]
    return [f'-DINSTRUCTIONS="{header}"', f"-DLANES={lanes}", "-ffp-contract=off", *needs.values()]


def _wrong_build() -> str | None:
    if sys.platform != "linux":
        return "runs only on Linux"
    if "LLAMA_CPP_LIB_PATH" in os.environ:
        return "may not match the llama.cpp that LLAMA_CPP_LIB_PATH names"
    if has_accelerator():  # It would abort at our operations.
        return "is off where llama.cpp has a BLAS back end"
    return None


def obstacle() -> str | None:
    """Says why no kernel is in use, unless building it failed and has said so."""
    if not suitable():
        return _wrong_build() or "needs an x86 CPU with AVX2, and a llama-cpp-python built for it"
    if os.environ.get(SWITCH) == "off":
        return f"is switched off by ${SWITCH}"
    if (asked := os.environ.get(SWITCH)) and asked not in suitable():
        return f"has no kind {asked!r} here. Set {SWITCH} to {' or '.join(suitable())}"
    return None


def _require(handle: int | None) -> int:
    if not handle:
        raise MemoryError
    return handle
