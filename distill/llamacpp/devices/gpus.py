"""Lists the GPUs that llama.cpp has, which need not be those that torch has."""

import ctypes
import sys
from dataclasses import dataclass
from typing import Any

import llama_cpp

from distill.llamacpp.bindings.ggml import function

_GPU = 1
_INTEGRATED = 2
_ACCELERATOR = 3


@dataclass(frozen=True)
class Gpu:
    handle: int
    name: str
    free: int  # bytes
    shares_memory: bool  # with the CPU


def gpus() -> list[Gpu]:
    """Gives those that llama.cpp spreads a model over, with the memory that is free just now."""
    return [_described(handle) for handle in _gpu_handles()]


def back_ends() -> list[str]:
    handles = map(function("ggml_backend_reg_get"), range(function("ggml_backend_reg_count")()))
    return [function("ggml_backend_reg_name")(handle).decode() for handle in handles]


def has_gpu() -> bool:
    return bool(_gpu_handles())


def has_accelerator() -> bool:
    """A library such as BLAS joins every context, wherever its model is."""
    return bool(_handles(_ACCELERATOR))


def wheel_command(index: str) -> str:
    """Replaces llama-cpp-python by one of its maker's own builds, such as `cu124` or `metal`."""
    return (
        "pip install --force-reinstall --no-deps --only-binary :all: "
        f"llama-cpp-python=={llama_cpp.__version__} "
        f"--extra-index-url https://abetlen.github.io/llama-cpp-python/whl/{index}"
    )


def roomiest() -> Gpu:
    return max(gpus(), key=lambda gpu: gpu.free)


def device_list(*chosen: Gpu) -> Any:
    """Gives them in the form of a model's `devices`. The pointer keeps its array alive."""
    handles = (ctypes.c_void_p * (len(chosen) + 1))(*(gpu.handle for gpu in chosen))
    return ctypes.cast(handles, ctypes.c_void_p)


def _gpu_handles() -> list[int]:
    return _handles(_GPU) or _handles(_INTEGRATED)


def _handles(kind: int) -> list[int]:
    handles = map(function("ggml_backend_dev_get"), range(function("ggml_backend_dev_count")()))
    return [handle for handle in handles if function("ggml_backend_dev_type")(handle) == kind]


def _described(handle: int) -> Gpu:
    free = ctypes.c_size_t()
    total = ctypes.c_size_t()
    function("ggml_backend_dev_memory")(handle, ctypes.byref(free), ctypes.byref(total))
    name = function("ggml_backend_dev_description")(handle).decode(errors="replace")
    integrated = function("ggml_backend_dev_type")(handle) == _INTEGRATED
    return Gpu(handle, name, free.value, integrated or sys.platform == "darwin")
