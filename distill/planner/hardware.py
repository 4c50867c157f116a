"""A plan is for this machine, which is timed, or for one that is only described."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from timeit import repeat

import numpy as np

from distill.llamacpp import Placement, kernel
from distill.llamacpp.bindings import amx
from distill.llamacpp.devices import gpus as offloading
from distill.util import machine
from distill.util.errors import DistillError


@dataclass(frozen=True)
class Processor:
    """This is one GPU, or all of a CPU."""

    flops: float  # of large products, in the training precision
    exact_flops: float  # in float32
    memory: int = 0  # a GPU's own
    bandwidth: float = 0  # bytes a second, where a data sheet gives it
    weight_bytes: int = 2  # of each weight, while torch runs a teacher


# From the makers' data sheets: dense TFLOPS in bfloat16 and float32, GiB, and TB a second.
_GPUS = {
    "B200": (2250, 75, 178, 7.7),
    "H200": (989, 67, 140, 4.8),
    "H100": (989, 67, 79, 3.35),
    "A100": (312, 19.5, 79, 2.0),
    "A100-40GB": (312, 19.5, 39, 1.55),
    "L40S": (362, 91, 44, 0.86),
    "RTX5090": (209, 104, 31, 1.79),
    "RTX4090": (165, 82, 23, 1.0),
    "RTX3090": (71, 35, 23, 0.94),
}
OF_A_GPUS_PEAK = 0.3  # Real work gets this share of its FLOPs.
_GPUS_IN_A_NODE = 8
_CORES_FOR_A_GPU = 8


@dataclass(frozen=True)
class Hardware:
    name: str
    processor: Processor
    threads: int
    gpus: int  # that torch has, on the first machine
    workers: int  # on all machines
    gpu_layers: int  # of the target, in llama.cpp; -1 is all
    memory: int | None = None  # free; unknown for a described machine
    disk: int | None = None
    offload_room: tuple[int, ...] = ()  # bytes, on each GPU that llama.cpp has
    unified: bool = False  # Those GPUs share the main memory.
    repacks: bool = False  # llama.cpp keeps a second copy of the weights, laid out for AMX

    @property
    def gpu_memory(self) -> int | None:
        """Gives the bytes of the smallest GPU that torch or llama.cpp would use."""
        return self.processor.memory or min(self.offload_room, default=None)

    @property
    def described(self) -> bool:
        return self.memory is None


def described(gpus: str, threads: int | None, gpu_layers: int | None) -> Hardware:
    """Assumes a worker on each GPU, and a llama.cpp that is built for them."""
    match = re.fullmatch(r"(?:([1-9]\d{0,3})[X*])?(.+)", gpus.upper().replace(" ", ""))
    if not match or match[2] not in _GPUS:
        raise DistillError(
            f"--gpus {gpus} is unknown. Write it like 8xH100, with one of: {', '.join(_GPUS)}."
        )
    count = int(match[1] or 1)
    (flops, exact, memory, bandwidth) = _GPUS[match[2]]
    near = min(count, _GPUS_IN_A_NODE)
    return Hardware(
        name=f"{count}x{match[2]}",
        processor=Processor(flops * 1e12, exact * 1e12, memory << 30, bandwidth * 1e12),
        threads=threads or near * _CORES_FOR_A_GPU,
        gpus=near,
        workers=count,
        gpu_layers=-1 if gpu_layers is None else gpu_layers,
        offload_room=(memory << 30,) * near,
    )


def this_machine(placement: Placement, folder: Path) -> Hardware:
    processor, gpus = _timed(placement)
    offloaded_to = offloading.gpus() if placement.gpu_layers or placement.draft_gpu_layers else []
    return Hardware(
        name=machine.describe(),
        processor=processor,
        threads=placement.threads,
        gpus=gpus,
        workers=int(os.environ["WORLD_SIZE"]) if machine.under_torchrun() else 1,
        gpu_layers=placement.gpu_layers,
        memory=machine.free_memory(),
        disk=machine.free_disk(folder),
        offload_room=tuple(gpu.free for gpu in offloaded_to),
        unified=any(gpu.shares_memory for gpu in offloaded_to),
        repacks=not kernel.in_use() and amx.in_use(),
    )


@cache
def _timed(placement: Placement) -> tuple[Processor, int]:
    """Times torch's device. Planning needs no torch, and then numpy stands in."""
    with suppress(ImportError, DistillError):
        from distill.compute.device import gpu_memory, matmul_rate, open_device, release_memory
        from distill.compute.linear import weight_bytes

        device = open_device(placement)
        memories = gpu_memory(device)
        rates = matmul_rate(device), matmul_rate(device, exact=True)
        processor = Processor(*rates, min(memories, default=0), weight_bytes=weight_bytes(device))
        release_memory()
        return processor, len(memories)
    matrix = np.ones((1024, 1024), np.float32)
    rate = 2 * len(matrix) ** 3 / min(repeat(lambda: matrix @ matrix, number=1))
    return Processor(rate, rate, weight_bytes=4), 0
