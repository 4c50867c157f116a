"""A model's hidden states, for drafts that read them."""

import ctypes
from collections.abc import Sequence
from typing import Any

import llama_cpp
import numpy as np

from distill.errors import DistillError
from distill.llamacpp.model import Model

# Asking any architecture that does not record its layers' inputs aborts the process.
SHOW_STATES = ("llama", "qwen3", "qwen3moe", "gpt-oss")


def as_rows(pointer: Any, count: int, width: int, owner: object = None) -> np.ndarray:
    """A view of llama.cpp's own memory, valid until its next batch."""
    floats: Any = (ctypes.c_float * (count * width)).from_address(
        ctypes.addressof(pointer.contents)
    )
    floats.owner = owner  # whose memory it is, if the array must keep that alive
    return np.frombuffer(floats, np.float32).reshape(count, width)


class States:
    """What entered the watched layers: in the last batch, and at each position of a sequence."""

    def __init__(self, handle: llama_cpp.llama_context_p, model: Model, size: int) -> None:
        self._handle, self._model, self._size = handle, model, size
        self._kept: dict[int, np.ndarray] = {}
        self.layers: Sequence[int] = ()  # those last asked for

    def watch(self, layers: Sequence[int]) -> None:
        """From the next batch on. Positions that it has not seen read as zeros."""
        model = self._model
        if layers and model.file.architecture not in SHOW_STATES:
            raise DistillError(
                f"llama.cpp does not give the hidden states of {model.name} "
                f"({model.file.architecture}), which an EAGLE-3 head reads. Use a plain draft."
            )
        if not all(0 <= layer < model.setting("block_count") for layer in layers):
            raise ValueError(f"{model.name} does not have all of the layers {layers}")
        for layer in set(layers) - set(self._kept):
            llama_cpp.llama_set_embeddings_layer_inp(self._handle, layer, True)
            self._kept[layer] = np.zeros((self._size, model.setting("embedding_length")), "f4")
        self.layers = layers

    def of_batch(self, count: int) -> np.ndarray:
        """[count, layers x width]"""
        return np.hstack([self._entering(layer, count) for layer in self.layers])

    def at(self, layers: Sequence[int], start: int, end: int) -> np.ndarray:
        """[positions, layers x width]"""
        return np.concatenate([self._kept[layer][start:end] for layer in layers], 1)

    def keep(self, rows: slice, position: int) -> None:
        """These rows of the last batch stand from `position` on."""
        for layer, kept in self._kept.items():
            states = self._entering(layer, rows.stop)[rows]
            kept[position : position + len(states)] = states

    def forget(self, start: int, end: int) -> None:
        for kept in self._kept.values():
            kept[start:end] = 0

    def _entering(self, layer: int, count: int) -> np.ndarray:
        pointer = llama_cpp.llama_get_embeddings_layer_inp(self._handle, layer)
        return as_rows(pointer, count, self._kept[layer].shape[1])
