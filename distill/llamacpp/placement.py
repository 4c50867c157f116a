"""The options that say where models run are resolved here, once for each command."""

from dataclasses import dataclass

import llama_cpp

from distill.llamacpp.library import prepare
from distill.util.errors import DistillError
from distill.util.machine import cores

_DEVICES = ("auto", "cpu", "cuda", "mps")


@dataclass(frozen=True)
class Placement:
    device: str  # torch resolves "auto" for itself, since it may see a GPU that llama.cpp can't.
    threads: int
    gpu_layers: int  # -1 offloads all of them.
    draft_gpu_layers: int
    key: str  # Stored runs and choices hash this, so it must never change.


def place(
    device: str = "auto",
    threads: int | None = None,
    gpu_layers: int | None = None,
    draft_gpu_layers: int | None = None,
) -> Placement:
    if device not in _DEVICES:
        raise DistillError(f"--device {device} is unknown. Use {', '.join(_DEVICES)}.")
    if threads is not None and not 1 <= threads <= 512:
        raise DistillError(f"--threads is {threads}. Give a number from 1 to 512.")
    return Placement(
        device=device,
        threads=threads or cores(),
        gpu_layers=gpu_layers_for(device, gpu_layers),
        draft_gpu_layers=gpu_layers_for(device, draft_gpu_layers),
        key=f"Placement({device=}, {threads=}, {gpu_layers=}, {draft_gpu_layers=})",
    )


def has_gpu() -> bool:
    prepare()
    return llama_cpp.llama_supports_gpu_offload()


def gpu_layers_for(device: str, asked: int | None) -> int:
    """Unless a number was asked for, all layers are offloaded if a GPU may be used."""
    available = has_gpu()
    if not available and (asked or (asked is None and device in ("cuda", "mps"))):
        backend = "METAL" if device == "mps" else "CUDA"
        raise DistillError(
            "a GPU was asked for, but this llama-cpp-python finds none. Use the CPU, or "
            f'rebuild it: CMAKE_ARGS="-DGGML_{backend}=on" pip install --force-reinstall '
            f"--no-cache-dir llama-cpp-python=={llama_cpp.__version__}"
        )
    if asked is not None:
        return asked
    return -1 if available and device != "cpu" else 0
