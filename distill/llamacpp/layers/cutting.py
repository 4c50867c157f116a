"""Writes a GGUF without some of its layers or experts.

llama.cpp derives much from a layer's number, and some things from the depth. The keys here restate
what can be restated.
"""

import re
from collections.abc import Collection, Mapping
from functools import partial
from math import lcm
from pathlib import Path

from gguf import GGUFValue, GGUFValueType

from distill.formats.gguf_file import GGUFFile, Metadata, Tensor
from distill.formats.gguf_writer import LazyTensor, write_gguf
from distill.llamacpp.bindings.architectures import ROPELESS_EVERY
from distill.llamacpp.layers.experts import Kept, restated, thinned

_PERIODS = ("interleave_moe_layer_step", "moe_every_n_layers", "rescale_every_n_layers")
BLOCK = re.compile(r"blk\.(\d+)\.(.*)")


def period_of(file: GGUFFile) -> int:
    """Layers keep their kinds only if they are dropped so many at a time."""
    stated = (file.setting(key) or 1 for key in _PERIODS)
    return lcm(ROPELESS_EVERY.get(file.architecture, 1), *stated)


def write_without(
    file: GGUFFile,
    windowed: Collection[int],
    dropped: Collection[int],
    path: Path,
    experts: Kept | None = None,
    changed: Mapping[str, Tensor] | None = None,
) -> None:
    """What stays is copied byte for byte, unless `changed`. The `windowed` layers keep sliding."""
    metadata, names = _kept_names(file, dropped)
    metadata = restated(file, metadata, experts or {})
    sources = file.tensors | dict(changed or {})
    tensors = {new: thinned(file, old, sources[old], experts or {}) for new, old in names.items()}
    kept = kept_layers(file.setting("block_count"), dropped)

    def restate(key: str, flags: list[bool]) -> None:
        """A pattern that still holds is left as it was, for the sake of older llama.cpps."""
        own = [flags[layer] for layer in kept]
        if own != flags[: len(own)] and not isinstance(file.setting(key), list):
            flagged = GGUFValue(own, GGUFValueType.ARRAY, GGUFValueType.BOOL)
            metadata[f"{file.architecture}.{key}"] = flagged

    layers = range(file.setting("block_count"))
    restate("attention.sliding_window_pattern", [layer in windowed for layer in layers])
    if interval := file.setting("full_attention_interval"):
        recurrent = [layer < file.depth and bool((layer + 1) % interval) for layer in layers]
        restate("attention.recurrent_layers", recurrent)
    if dense := metadata.get(key := f"{file.architecture}.leading_dense_block_count"):
        metadata[key] = GGUFValue(sum(layer < dense.value for layer in kept), dense.type)
    write_gguf(path, file.architecture, metadata, tensors)


def kept_layers(depth: int, dropped: Collection[int]) -> list[int]:
    return [layer for layer in range(depth) if layer not in dropped]


def kept_parts(file: GGUFFile, skipped: Collection[int]) -> tuple[Metadata, dict[str, Tensor]]:
    metadata, names = _kept_names(file, skipped)
    return metadata, {new: file.tensors[old] for new, old in names.items()}


def _kept_names(file: GGUFFile, skipped: Collection[int]) -> tuple[Metadata, dict[str, str]]:
    """Gives the keys, and each tensor's old name under its new one."""
    count = f"{file.architecture}.block_count"
    kept = kept_layers(file.get(count), skipped)
    metadata = file.metadata | {count: GGUFValue(len(kept), file.metadata[count].type)}
    for key, field in file.metadata.items():
        is_list = key.startswith(file.architecture) and isinstance(field.value, list)
        if is_list and len(field.value) in (file.get(count), file.depth) and "sections" not in key:
            own = [field.value[layer] for layer in kept if layer < len(field.value)]
            metadata[key] = GGUFValue(own, field.type, field.sub_type)
    names = {}
    for name in file.tensors:
        if not (match := BLOCK.fullmatch(name)):
            names[name] = name
        elif int(match[1]) in kept:
            names[f"blk.{kept.index(int(match[1]))}.{match[2]}"] = name
    return metadata, names


def lazy_tensors(tensors: dict[str, Tensor]) -> dict[str, LazyTensor]:
    return {
        name: LazyTensor(t.dims, t.type, partial(Tensor.copy, t)) for name, t in tensors.items()
    }
