"""Says which parts of a model go to the GPUs, and works out how many of them fit."""

import ctypes
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import ggml

CACHE_TYPES = ("f16", "q8_0", "q4_0")
SPARE = 1 << 30  # bytes that are left free on each GPU, as llama-server leaves them

_BLOCK = re.compile(r"blk\.(\d+)\.")
_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"
_BATCH = 512  # tokens that llama.cpp sizes its working memory for
_WORKING_WIDTHS = 16  # Each token of a batch needs about so many hidden states of working memory.


@dataclass(frozen=True)
class Offload:
    layers: int = 0  # the last so many, counting the output head as one; -1 is all
    cpu_moe: int = 0  # The experts of the first so many layers stay in RAM; -1 is all.
    cache_type: str = "f16"
    one_gpu: bool = False

    @property
    def quantises_cache(self) -> bool:
        return self.cache_type != "f16"

    @property
    def ggml_cache_type(self) -> GGMLQuantizationType:
        return GGMLQuantizationType[self.cache_type.upper()]


def fitted(
    wanted: Offload, file: GGUFFile, context: int, free: Sequence[int], beside: float
) -> Offload:
    """Gives up experts first, and then layers, until one GPU has `beside` bytes to spare too."""
    needs = Needs(file, context, wanted.ggml_cache_type)
    blocks = needs.blocks
    options = [wanted]
    if not wanted.cpu_moe and needs.experts.any():
        options += [replace(wanted, cpu_moe=count) for count in range(1, blocks + 1)]
    options += [replace(options[-1], layers=count) for count in range(blocks, 0, -1)]
    for option in options:
        left = np.subtract(free, needs.on_each(option, free)) - SPARE
        if left.min() >= 0 and left.max() >= beside:
            return option
    return replace(wanted, layers=0)


class Needs:
    """Estimates a model's bytes, by layer. The output head comes last."""

    def __init__(self, file: GGUFFile, context: int, cache_type: GGMLQuantizationType) -> None:
        self.blocks: int = file.setting("block_count", 0)
        self.weights = np.zeros(self.blocks + 1)
        self.experts = np.zeros(self.blocks + 1)
        table = "output.weight" if "output.weight" in file.tensors else "token_embd.weight"
        for name, tensor in file.tensors.items():
            if block := _BLOCK.match(name):
                kind = self.experts if re.search(_EXPERTS, name) else self.weights
                kind[min(int(block[1]), self.blocks)] += tensor.data.nbytes
            elif name == table:
                self.weights[-1] += tensor.data.nbytes
        width = file.setting("embedding_length", 0)
        heads = file.setting("attention.head_count", 0)
        head_size = width // max(np.max(heads), 1)
        sizes = sum(file.setting(f"attention.{x}_length", head_size) for x in ("key", "value"))
        kv_heads = np.resize(file.setting("attention.head_count_kv", heads), self.blocks)
        block_size, block_bytes = GGML_QUANT_SIZES[cache_type]
        vocab = len(file.get("tokenizer.ggml.tokens", ()))
        self.cache = context * kv_heads * sizes * block_bytes / block_size
        self._kept = np.append(self.cache, 4 * _BATCH * vocab)  # The head keeps logits.
        self._working = 4 * _BATCH * (_WORKING_WIDTHS * width + context)

    def on_each(self, offload: Offload, free: Sequence[int]) -> np.ndarray:
        """llama.cpp gives each GPU a run of layers, as many as its share of the free memory."""
        sizes = (self._offloaded(offload) + self._kept)[self.first_layer(offload) :]
        ends = np.cumsum(free) / max(sum(free), 1)
        owners = ends.searchsorted(np.arange(len(sizes)) / max(len(sizes), 1), "right")
        used = np.bincount(owners.clip(max=len(free) - 1), sizes, len(free))
        return used + self._working * (used > 0)

    def share(self, offload: Offload) -> float:
        """Says how much of the weights is on GPUs."""
        offloaded = self._offloaded(offload)[self.first_layer(offload) :]
        return float(offloaded.sum() / max((self.weights + self.experts).sum(), 1))

    def first_layer(self, offload: Offload) -> int:
        return 0 if offload.layers < 0 else max(self.blocks + 1 - offload.layers, 0)

    def _offloaded(self, offload: Offload) -> np.ndarray:
        in_ram = self.blocks if offload.cpu_moe < 0 else offload.cpu_moe
        return self.weights + self.experts * (np.arange(self.blocks + 1) >= in_ram)


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


@cache  # A model keeps pointing at it.
def overrides(pattern: str, buffer_type: int) -> Any:
    """Gives a model's `tensor_buft_overrides`."""
    override = _Override(pattern.encode(), buffer_type)
    return ctypes.cast((_Override * 2)(override), ctypes.c_void_p)  # It ends in a null.


def experts_in_ram(count: int) -> ctypes.c_void_p:
    layers = r"\d+" if count < 0 else "|".join(map(str, range(count)))
    return overrides(rf"blk\.({layers}){_EXPERTS}", ggml.function("ggml_backend_cpu_buffer_type")())
