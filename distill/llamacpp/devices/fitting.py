"""Estimates the memory that a model and its cache take, and works out how much of them fits."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from distill.formats.gguf_file import GGUFFile
from distill.llamacpp.contexts.layout import BATCH, ONE, SNAPSHOTS, Layout
from distill.llamacpp.devices.offload import EXPERTS, Offload
from distill.llamacpp.model import windowed_layers_of

SPARE = 1 << 30  # bytes that are left free on each GPU, as llama-server leaves them

_BLOCK = re.compile(r"blk\.(\d+)\.")
_RECURRENT = ("ssm_", "shortconv", "time_mix")
_WORKING_WIDTHS = 16  # Each token of a batch needs about so many hidden states of working memory.


def fitted(wanted: Offload, needs: "Needs", free: Sequence[int], beside: float) -> Offload:
    """Gives up experts first, and then layers, until one GPU has `beside` bytes to spare too."""
    blocks = needs.blocks
    options = [wanted]
    if not wanted.cpu_moe and needs.experts.any():
        options += [replace(wanted, cpu_moe=count) for count in range(1, blocks + 1)]
    options += [replace(options[-1], layers=count) for count in range(blocks, 0, -1)]
    fitting = (option for option in options if needs.fit(option, free, beside))
    return next(fitting, replace(wanted, layers=0))


class Needs:
    """Estimates a model's bytes, by layer. The output head comes last."""

    def __init__(
        self, file: GGUFFile, context: int, cache_type: GGMLQuantizationType, layout: Layout = ONE
    ) -> None:
        self.blocks: int = file.setting("block_count", 0)
        self.weights = np.zeros(self.blocks + 1)
        self.experts = np.zeros(self.blocks + 1)
        table = "output.weight" if "output.weight" in file.tensors else "token_embd.weight"
        for name, tensor in file.tensors.items():
            if block := _BLOCK.match(name):
                kind = self.experts if re.search(EXPERTS, name) else self.weights
                kind[min(int(block[1]), self.blocks)] += tensor.data.nbytes
            elif name == table:
                self.weights[-1] += tensor.data.nbytes
        width = file.setting("embedding_length", 0)
        vocab = len(file.get("tokenizer.ggml.tokens", ()))
        self.cache = _cache_bytes(file, context, cache_type, layout)
        self._kept = np.append(self.cache, 4 * BATCH * vocab)  # The head keeps logits.
        self._working = 4 * BATCH * (_WORKING_WIDTHS * width + context)

    def fit(self, offload: Offload, free: Sequence[int], beside: float) -> bool:
        """Says whether the GPUs have room, and one of them has `beside` bytes to spare too."""
        left = np.subtract(free, self.on_each(offload, free)) - SPARE
        return bool(left.min() >= 0 and left.max() >= beside)

    def on_each(self, offload: Offload, free: Sequence[int]) -> np.ndarray:
        """llama.cpp gives each GPU a run of layers, as many as its share of the free memory."""
        sizes = (self._offloaded(offload) + self._kept)[self.first_layer(offload) :]
        ends = np.cumsum(free) / max(sum(free), 1)
        owners = ends.searchsorted(np.arange(len(sizes)) / max(len(sizes), 1), "right")
        used = np.bincount(owners.clip(max=len(free) - 1), sizes, len(free))
        cached = offload.moe_cache * np.divide(free, max(sum(free), 1))
        return used + (self._working + cached) * (used > 0)

    def share(self, offload: Offload) -> float:
        """Says how much of the weights is on GPUs."""
        offloaded = self._offloaded(offload)[self.first_layer(offload) :]
        return float(offloaded.sum() / max((self.weights + self.experts).sum(), 1))

    def first_layer(self, offload: Offload) -> int:
        return 0 if offload.layers < 0 else max(self.blocks + 1 - offload.layers, 0)

    def _offloaded(self, offload: Offload) -> np.ndarray:
        in_ram = self.blocks if offload.cpu_moe < 0 else offload.cpu_moe
        return self.weights + self.experts * (np.arange(self.blocks + 1) >= in_ram)


def _cache_bytes(
    file: GGUFFile, context: int, cache_type: GGMLQuantizationType, layout: Layout
) -> np.ndarray:
    """Gives each layer's keys and values, or its recurrent state with every slot's snapshots."""
    blocks = file.setting("block_count", 0)
    windowed = np.isin(range(blocks), list(windowed_layers_of(file) if layout.windowed else ()))
    heads = file.setting("attention.head_count", 0)
    head_size = file.setting("embedding_length", 0) // max(np.max(heads), 1)
    sizes = np.zeros(blocks)
    for name in ("attention.key_length", "attention.value_length"):
        size = file.setting(name, head_size)
        sizes += np.where(windowed, file.setting(f"{name}_swa", size), size)
    sizes *= np.resize(file.setting("attention.head_count_kv", heads), blocks)
    window = layout.window_cells(file.setting("attention.sliding_window") or context, context)
    block_size, block_bytes = GGML_QUANT_SIZES[cache_type]
    cache = np.where(windowed, window, context) * sizes * block_bytes / block_size
    is_recurrent = _layers_with(file, _RECURRENT)
    attends = ~is_recurrent | _layers_with(file, ("attn_k.",))
    states = layout.slots * (1 + SNAPSHOTS * layout.speculates) * 4 * _state_floats(file)
    return cache * attends + states * is_recurrent


def _layers_with(file: GGUFFile, starts: tuple[str, ...]) -> np.ndarray:
    blocks = filter(None, map(_BLOCK.match, file.tensors))
    found = [int(block[1]) for block in blocks if block.string.startswith(starts, block.end())]
    return np.isin(range(file.setting("block_count", 0)), found)


def _state_floats(file: GGUFFile) -> int:
    """A state is a convolution's last inputs, and a matrix for each head."""
    width = file.setting("embedding_length", 0)
    if head_size := file.setting("wkv.head_size"):
        return width * (head_size + file.setting("token_shift_count", 2))
    if length := file.setting("shortconv.l_cache"):
        return width * (length - 1)
    inner, size, groups, kernel = (
        file.setting(f"ssm.{name}", 0)
        for name in ("inner_size", "state_size", "group_count", "conv_kernel")
    )
    return max(kernel - 1, 0) * (inner + 2 * groups * size) + inner * size
