"""Says which parts of a model go to the GPUs."""

import ctypes
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from gguf import GGMLQuantizationType

from distill.formats.gguf_file import GGUFFile
from distill.llamacpp.bindings import ggml
from distill.util.errors import BadValue

CACHE_TYPES = ("f16", "q8_0", "q4_0")

EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"


@dataclass(frozen=True)
class Offload:
    layers: int = 0  # the last so many, counting the output head as one; -1 is all
    cpu_moe: int = 0  # The experts of the first so many layers stay in RAM; -1 is all.
    cache_type: str = "f16"
    one_gpu: bool = False
    moe_cache: int = 0  # The GPUs keep so many bytes of the experts that stay in RAM.

    @property
    def quantises_cache(self) -> bool:
        return self.cache_type != "f16"

    @property
    def ggml_cache_type(self) -> GGMLQuantizationType:
        return GGMLQuantizationType[self.cache_type.upper()]


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


@cache  # A model keeps pointing at it.
def overrides(pattern: str, buffer_type: int) -> Any:
    """Gives a model's `tensor_buft_overrides`."""
    override = _Override(pattern.encode(), buffer_type)
    return ctypes.cast((_Override * 2)(override), ctypes.c_void_p)  # It ends in a null.


def experts_in_ram(count: int) -> ctypes.c_void_p:
    layers = r"\d+" if count < 0 else "|".join(map(str, range(count)))
    return overrides(rf"blk\.({layers}){EXPERTS}", ggml.function("ggml_backend_cpu_buffer_type")())


def moe_cache_for(file: GGUFFile, offload: Offload, name: str) -> int:
    """A target that has been fitted onto the CPU needs none."""
    if not (offload.moe_cache and offload.layers):
        return 0
    if not any(re.search(EXPERTS, tensor) for tensor in file.tensors):
        raise BadValue(f"--moe-cache is for a model with experts, and {name} has none.")
    return offload.moe_cache
