"""The options that say where models run are resolved here, once for each command."""

import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import llama_cpp

from distill.formats.gguf_file import GGUFFile, gguf_bytes
from distill.llamacpp.contexts.layout import ONE, Layout
from distill.llamacpp.devices.fitting import Needs, fitted
from distill.llamacpp.devices.gpus import gpus, has_gpu, wheel_command
from distill.llamacpp.devices.offload import CACHE_TYPES, Offload
from distill.llamacpp.model import Model
from distill.util.errors import BadValue, DistillError, as_bad_value
from distill.util.machine import cores, describe, free_memory
from distill.util.progress import note_once
from distill.util.units import parse_bytes

_DEVICES = ("auto", "cpu", "cuda", "mps")
_MOST_LAYERS = 1024
_USUAL_CONTEXT = 4096
_WITH_ITS_CACHE = 1.5  # A draft takes about so many times its file's size.


@dataclass(frozen=True)
class Placement:
    device: str  # torch resolves "auto" for itself, since it may see a GPU that llama.cpp can't.
    threads: int
    wanted: Offload  # for the target
    automatic: bool  # Less is offloaded if the target does not fit.
    draft_gpu_layers: int

    @property
    def gpu_layers(self) -> int:
        return self.wanted.layers

    def conditions(self) -> dict[str, Any]:
        """Gives what a timing that is taken with this placement depends on, beside its models."""
        machine = {"cpu": describe(), "gpus": [gpu.name for gpu in gpus()]}
        return asdict(self) | machine | {"llama_cpp": llama_cpp.__version__}

    def machine(self) -> str:
        """Names the hardware that it runs on."""
        return ", ".join([describe(), *(gpu.name for gpu in gpus() if self.gpu_layers)])

    def offload(
        self, target: Path, context: int = _USUAL_CONTEXT, drafts: float = 0, layout: Layout = ONE
    ) -> Offload:
        """Fits a target into the memory that is free now, beside drafts' files of so many bytes."""
        if not self.automatic:
            return self.wanted
        beside = _WITH_ITS_CACHE * drafts if self.draft_gpu_layers else 0
        needs = Needs(GGUFFile(target), context, self.wanted.ggml_cache_type, layout)
        found = fitted(self.wanted, needs, [gpu.free for gpu in gpus()], beside)
        if found != self.wanted:
            moe = f" --n-cpu-moe {found.cpu_moe}" if found.cpu_moe else ""
            note_once(f"To fit the GPU's memory, {target} gets --gpu-layers {found.layers}{moe}.")
        return found

    def largest_context(
        self, target: Path, layout: Layout, draft_bytes: Callable[[int], float]
    ) -> int:
        """Gives the model's own context, or as much as fits beside a draft for so many tokens.

        A cache takes at most half of the main memory that the weights leave.
        """
        file = GGUFFile(target)
        context: int = file.setting("context_length", _USUAL_CONTEXT)
        while context > _USUAL_CONTEXT:
            needs = Needs(file, context, self.wanted.ggml_cache_type, layout)
            draft = draft_bytes(context)
            in_ram = needs.cache[: needs.first_layer(self.wanted)].sum()
            weights = (1 - needs.share(self.wanted)) * gguf_bytes(target)
            fits = 2 * (in_ram + draft * (not self.draft_gpu_layers)) <= max(
                free_memory() - weights, 0
            )
            if self.gpu_layers:
                free = [gpu.free for gpu in gpus()]
                fits &= needs.fit(self.wanted, free, draft * bool(self.draft_gpu_layers))
            if fits:
                break
            context = max(context * 7 // 8 // 256 * 256, _USUAL_CONTEXT)
        return context

    def load(
        self, target: Path, context: int = _USUAL_CONTEXT, drafts: float = 0, *, mtp: bool = False
    ) -> Model:
        return Model(target, offload=self.offload(target, context, drafts), mtp=mtp)


def place(
    device: str = "auto",
    threads: int | None = None,
    gpu_layers: int | None = None,
    draft_gpu_layers: int | None = None,
    n_cpu_moe: int = 0,
    cache_type: str = "f16",
    moe_cache: str | int | None = None,
) -> Placement:
    if device not in _DEVICES:
        raise DistillError(f"--device {device} is unknown. Use {', '.join(_DEVICES)}.")
    if threads is not None and not 1 <= threads <= 512:
        raise DistillError(f"--threads is {threads}. Give a number from 1 to 512.")
    require_cpu_moe(n_cpu_moe)
    if cache_type.lower() not in CACHE_TYPES:
        raise DistillError(f"--cache-type {cache_type} is unknown. Use {', '.join(CACHE_TYPES)}.")
    layers = gpu_layers_for(device, gpu_layers)
    cached = moe_cache_bytes(moe_cache, layers)
    # A cache serves the experts that stay in RAM, so by default all do.
    cpu_moe = n_cpu_moe or -bool(cached)
    wanted = Offload(layers, cpu_moe, cache_type.lower(), moe_cache=cached)
    return Placement(
        device=device,
        threads=threads or cores(),
        wanted=wanted,
        automatic=gpu_layers is None and wanted.layers != 0,
        draft_gpu_layers=gpu_layers_for(device, draft_gpu_layers),
    )


def require_cpu_moe(count: int) -> None:
    if count not in range(-1, _MOST_LAYERS + 1):
        raise BadValue(f"--n-cpu-moe is {count}. Give a number of layers, or -1 for all.")


def moe_cache_bytes(size: str | int | None, gpu_layers: int) -> int:
    if size and not gpu_layers:
        raise BadValue("--moe-cache keeps experts on a GPU, and none is in use. Leave it out.")
    with as_bad_value():
        return parse_bytes(size) if size else 0


def gpu_layers_for(device: str, asked: int | None) -> int:
    """Unless a number was asked for, all layers are offloaded if a GPU may be used."""
    available = has_gpu()
    if not available and (asked or (asked is None and device in ("cuda", "mps"))):
        raise DistillError(
            "a GPU was asked for, but this llama-cpp-python finds none. Leave the option out, and "
            "torch will still train on any GPU that it has. Or install a build for it: "
            + wheel_command("metal" if device == "mps" or sys.platform == "darwin" else "cu124")
        )
    if asked is not None:
        return asked
    return -1 if available and device != "cpu" else 0
