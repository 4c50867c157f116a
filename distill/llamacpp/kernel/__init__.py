"""Chooses whether a model runs on our CPU kernel, which is compiled on first use."""

import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from math import inf

import llama_cpp

from distill.formats.gguf_file import GGUFFile, Tensor
from distill.kernel import building, layout
from distill.kernel.kinds import SWITCH
from distill.llamacpp.devices.gpus import device_list, has_accelerator
from distill.llamacpp.kernel import trial
from distill.llamacpp.kernel.matching import mismatch
from distill.llamacpp.kernel.store import Store
from distill.llamacpp.kernel.workspace import (
    GRAPH,
    PRODUCTS,
    Workspace,
    attention_unit,
    product_unit,
)
from distill.util.crowding import CROWDING
from distill.util.errors import DistillError
from distill.util.machine import free_memory
from distill.util.progress import note_once
from distill.util.units import show_bytes

__all__ = ["SWITCH", "Store", "Workspace"]

_stores: "weakref.WeakValueDictionary[object, Store]" = weakref.WeakValueDictionary()


def store_for(
    file: GGUFFile, *, mapped: bool = True, cache_type: str = "F16", is_flash: bool = True
) -> Store | None:
    """Models that are open on the same files share one. None leaves them to llama.cpp's code."""
    if not (kind := in_use()):
        if os.environ.get(SWITCH) != "off" and not 0 < _tried() < 1:
            note_once(f"Models will run slower, as our kernel {obstacle()}.")
        return None
    stats = [part.stat() for part in file.parts]
    key = kind, *((s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats)
    if store := _stores.get(key):
        return store
    copies = 1 if mapped else 2  # Only a file's pages can be given back once they are packed.
    if (size := copies * sum(stat.st_size for stat in stats)) > free_memory():
        note_once(
            f"{file.parts[0]} will run slower, on llama.cpp's own code: our kernel needs "
            f"{show_bytes(size)} of free memory to hold it."
        )
        return None
    matrices = {tensor.type.name for tensor in file.tensors.values() if len(tensor.dims) > 1}
    units = [attention_unit(cache_type, cache_type, is_flash), *map(product_unit, sorted(matrices))]
    store = new_store(kind, filter(None, units))
    if store:
        _stores[key] = store
    return store


def new_store(kind: str, units: Iterable[str] = ()) -> Store | None:
    """Compiles these units side by side. Any other is compiled when a graph first needs it."""
    try:
        building.build(kind, [*units, GRAPH, PRODUCTS])
    except DistillError as cause:
        note_once(
            f"Models will run slower, as our kernel can't be built: {cause}. "
            f"Set DISTILL_CACHE to a folder that you can write to, or {SWITCH}=off to do without."
        )
        return None
    return Store(kind)


def packs(name: str, tensor: Tensor) -> bool:
    """Says whether the kernel reads only its own copy of a tensor, as it does of most."""
    is_matrix = name.endswith(".weight") and len(tensor.dims) > 1
    return is_matrix and tensor.type.name in layout.QUANTISED and "embd" not in name


def leave_weights_alone(params: llama_cpp.llama_model_params) -> None:
    params.use_extra_bufts = False
    params.devices = device_list()  # A GPU would abort at our operations.


@contextmanager
def sharing_cores(context: llama_cpp.llama_context_p) -> Iterator[None]:
    """Call around a pass on the kernel. Off it, fewer threads could change the logits."""
    wanted = llama_cpp.llama_n_threads(context), llama_cpp.llama_n_threads_batch(context)
    with CROWDING.threads(max(wanted)) as most:
        if most == max(wanted):
            yield
            return
        llama_cpp.llama_set_n_threads(context, *(min(count, most) for count in wanted))
        try:
            yield
        finally:
            llama_cpp.llama_set_n_threads(context, *wanted)


def in_use() -> str | None:
    """Names the kind of kernel that new models get."""
    return None if obstacle() else os.environ.get(SWITCH) or suitable()[0]


@cache
def suitable() -> list[str]:
    """Lists the kinds that can run here, the best first."""
    return [] if _wrong_build() else building.host_kinds()


def obstacle() -> str | None:
    """Says why no kernel is in use."""
    asked = os.environ.get(SWITCH)
    if asked == "off":
        return f"is switched off by ${SWITCH}"
    if not suitable():
        return _wrong_build() or "needs an x86 CPU with AVX2, or an ARM CPU with dot products"
    if asked and asked not in suitable():
        return f"has no kind {asked!r} here. Set {SWITCH} to {' or '.join(suitable())}"
    if (speedup := _tried()) == 0:
        return f"failed its trial here. Set {SWITCH}=off to skip that"
    if speedup < 1:
        return f"ran at {speedup:.2f} of the speed of llama.cpp's own code here"
    return None


def _tried() -> float:
    """Gives its speed-up in the trial, or infinity where there is no call for one."""
    if os.environ.get(SWITCH) or not suitable() or trial.is_timed(suitable()[0]):
        return inf
    return trial.speedup(suitable()[0])


def _wrong_build() -> str | None:
    if has_accelerator():  # It would abort at our operations.
        return "is off where llama.cpp has a BLAS back end"
    if differs := mismatch():
        return f"does not match this llama.cpp, which has another {differs}"
    return None
