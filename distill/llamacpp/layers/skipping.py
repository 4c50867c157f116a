"""Loads a model with some of its layers left out."""

import ctypes
import os
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from distill.families import capabilities_of
from distill.formats.gguf_file import GGUFFile, Metadata, Tensor
from distill.formats.gguf_writer import write_header
from distill.llamacpp import kernel
from distill.llamacpp.bindings import ggml
from distill.llamacpp.bindings.library import last_error
from distill.llamacpp.layers.cutting import BLOCK, kept_parts, lazy_tensors, write_without
from distill.llamacpp.model import Model, load_draft, windowed_layers_of
from distill.llamacpp.residence import Watch
from distill.util.errors import DistillError
from distill.util.files import atomic
from distill.util.machine import require_disk

# Given a model's tensors one by one, llama.cpp also asks for every optional one.
_OPTIONAL = ("bias", "scale", "rope_freqs.weight")
_FOR_POOLING = ("cls.", "dense_")  # a draft never reads these


def require_skippable(file: GGUFFile, name: str) -> int:
    """Raises unless its layers are all alike, and gives its depth."""
    depth = file.get(f"{file.architecture}.block_count", 0)
    blocks: list[set[tuple[str, tuple[int, ...]]]] = [set() for _ in range(depth)]
    for key, tensor in file.tensors.items():
        if (match := BLOCK.fullmatch(key)) and int(match[1]) < depth:
            blocks[int(match[1])].add((match[2], tensor.dims))
    by_layer = any(key.startswith("per_layer") for key in file.tensors)
    if depth < 3 or by_layer or any(block != blocks[0] for block in blocks):
        raise DistillError(
            f"{name} can't draft for itself, which takes three or more layers that are all alike. "
            "Use --draft lookup, or make a draft with: distill run"
        )
    return depth


def without_layers(file: GGUFFile, skipped: Sequence[int], gpu_layers: int, copy: Path) -> Model:
    """It runs on `file`'s own pages where it can, and otherwise from a `copy`."""
    metadata, tensors = kept_parts(file, skipped)
    experts = file.get(f"{file.architecture}.expert_count")
    if capabilities_of(file.architecture).shareable and not (gpu_layers or experts):
        return _Shared(file, metadata, tensors)
    if not copy.exists():
        require_disk(sum(tensor.data.nbytes for tensor in tensors.values()), copy)
        with atomic(copy) as scratch:
            write_without(file, windowed_layers_of(file), skipped, scratch)
    return load_draft(copy, gpu_layers)


class _Shared(Model):
    """llama.cpp reserves memory for each tensor, which stays untouched: we point it elsewhere."""

    shares_weights = True

    def __init__(self, whole: GGUFFile, metadata: Metadata, tensors: dict[str, Tensor]) -> None:
        self.name = str(whole.parts[0])
        self.file = whole.altered(metadata, tensors)
        self._tensors = {"output.weight": tensors["token_embd.weight"]} | tensors
        self._names = {id(tensor): name.encode() for name, tensor in whole.tensors.items()}
        self._copy = cache(lambda name: whole.tensors[name.decode()].copy())
        self._unknown: list[str] = []
        self._load(vocab_only=False)
        self.watch = Watch(whole.parts)
        if self._unknown:
            raise DistillError(
                f"{self.name} can't draft for itself: llama.cpp asks for {self._unknown[0]}, "
                "which it lacks. Use another draft."
            )

    def _open(self, params: llama_cpp.llama_model_params) -> Any:
        params.tensor_buft_overrides = None  # type: ignore[assignment]
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "header.gguf")
            file = self.file
            write_header(path, file.architecture, file.metadata, lazy_tensors(self._tensors))
            header = ggml.function("gguf_init_from_file")(
                os.fsencode(path), ggml.HeaderParams(True, None)
            )
        if not header:
            raise DistillError(f"llama.cpp can't read {self.name}: {last_error()}.")
        fill = ggml.FillTensor(self._fill)
        handle = ggml.function("llama_model_init_from_user")(header, fill, None, params)
        ggml.function("gguf_free")(header)
        return handle

    def _fill(self, tensor: Any, _: object) -> None:
        raw = tensor.contents
        size = ggml.function("ggml_nbytes")(tensor)
        name = raw.name.decode()
        if (own := self._tensors.get(name)) and own.data.nbytes == size:
            raw.name = self._names[id(own)]  # The kernel finds the target's packed copy by this.
            mapped = not self.store or kernel.packs(raw.name.decode(), own)
            raw.data = (own.data if mapped else self._copy(raw.name)).ctypes.data
        elif not own and name.endswith(_OPTIONAL):
            neutral = np.full(size // 4, not name.endswith("bias"), np.float32)
            ctypes.memmove(raw.data, neutral.ctypes.data, size)
        elif not name.startswith(_FOR_POOLING):
            self._unknown.append(name)
