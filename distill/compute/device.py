"""Decides which device and precision torch uses. No other torch code tests a device's name."""

import gc
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import numpy as np
import torch

from distill.llamacpp import Placement
from distill.util.errors import DistillError
from distill.util.machine import trim_heap, under_torchrun

_TIMED_CALLS = 5


def open_device(placement: Placement) -> torch.device:
    torch.set_num_threads(placement.threads)
    available = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    name = (
        next(filter(available.get, available)) if placement.device == "auto" else placement.device
    )
    if not available[name]:
        raise DistillError(
            f"--device {placement.device} was asked for, but torch finds no such device. "
            "Use --device cpu, or install a GPU build from https://pytorch.org/get-started"
        )
    return _workers_own(name) if under_torchrun() else torch.device(name)


def _workers_own(name: str) -> torch.device:
    if name == "mps":
        raise DistillError("workers can't share a Mac's GPU. Run without torchrun.")
    if name == "cpu":
        return torch.device(name)
    if (number := int(os.environ["LOCAL_RANK"])) >= (gpus := torch.cuda.device_count()):
        raise DistillError(f"this machine has {gpus} GPUs. Use --nproc-per-node {gpus}.")
    torch.cuda.set_device(number)  # each time, since llama.cpp leaves its last GPU selected
    return torch.device(name, number)


@cache
def compute_dtype(device: torch.device) -> torch.dtype:
    """Gives bfloat16 where the hardware has it. Emulated, it is far slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def is_cpu(device: torch.device) -> bool:
    return device.type == "cpu"


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A plain copy to a GPU would first wait for all the work that is queued there."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(
        device,
        non_blocking=device.type != "mps",  # MPS might read it after it is freed.
    )


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    return torch.autocast(device.type, dtype) if dtype == torch.bfloat16 else nullcontext()


def own_memory(device: torch.device) -> tuple[int, int] | None:
    """Gives a GPU's free and total bytes, unless the device shares the main memory."""
    return torch.cuda.mem_get_info(device) if device.type == "cuda" else None


def release_memory() -> None:
    """Hands back what torch keeps for reuse, since llama.cpp may need it next."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if torch.mps.is_available():
        torch.mps.empty_cache()
    trim_heap()


def seconds_per_call(call: Callable[[], torch.Tensor]) -> float:
    """Times the best of several calls, after a warm-up."""
    times = []
    for _ in range(_TIMED_CALLS + 1):
        began = time.perf_counter()
        call().flatten()[0].item()  # waits for the device
        times.append(time.perf_counter() - began)
    return min(times[1:])


def matmul_rate(device: torch.device, exact: bool = False) -> float:
    """Times large square products in FLOPs a second, in training precision or in float32."""
    side = 2048 if device.type == "cpu" else 8192
    dtype = torch.float32 if exact else compute_dtype(device)
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    return 2 * side**3 / seconds_per_call(lambda: matrix @ matrix)


def gpu_memory(device: torch.device) -> list[int]:
    """Gives each GPU's bytes, and nothing for a device that shares the main memory."""
    gpus = range(torch.cuda.device_count() if device.type == "cuda" else 0)
    return [torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus]
