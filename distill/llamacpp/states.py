"""Keeps a model's hidden states, for drafts that read them."""

import ctypes
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import llama_cpp
import numpy as np

from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import architectures
from distill.llamacpp.model import Model
from distill.util.errors import DistillError

# These stand where a layer's number would, for two states that only some architectures give.
NEXTN = -1  # what a multi-token head reads
LAST_OUTPUT = -2  # what leaves the last layer


class Outline(NamedTuple):
    """A head must know this much of its target."""

    architecture: str
    width: int
    depth: int


def outline_of(file: GGUFFile) -> Outline:
    return Outline(file.architecture, file.setting("embedding_length"), file.depth)


def unreadable_layers(
    layers: Sequence[int], width: int, target: Outline, with_last: Container[str]
) -> list[str]:
    """Says why a head can't read these. Architectures `with_last` have one past the last layer."""
    architecture, own_width, depth = target
    if architecture not in architectures.LAYER_INPUTS:
        return [f"llama.cpp does not give the hidden states of a {architecture} model"]
    end = depth + (architecture in with_last)
    if layers and width == own_width and all(0 <= layer < end for layer in layers):
        return []
    return [
        f"it reads layers {layers} at width {width}; the target has {depth} of width {own_width}"
    ]


def as_rows(pointer: Any, count: int, width: int, owner: object = None) -> np.ndarray:
    """Gives a view of llama.cpp's own memory, valid until its next batch."""
    floats: Any = (ctypes.c_float * (count * width)).from_address(
        ctypes.addressof(pointer.contents)
    )
    floats.owner = owner  # whose memory it is, if the array must keep that alive
    return np.frombuffer(floats, np.float32).reshape(count, width)


class States:
    """Holds what entered the watched layers, in the last batch and at each position.

    One past the last layer stands for what the head reads. Every architecture gives that, but only
    for a batch that has logits in all of its rows; it is zero for any other.
    """

    def __init__(self, handle: llama_cpp.llama_context_p, model: Model, size: int) -> None:
        self._handle = handle
        self._model = model
        self._size = size
        self._kept: dict[int, np.ndarray] = {}
        self.layers: Sequence[int] = ()  # those last asked for
        self.final: int = model.file.depth
        self._final_shown = False

    def watch(self, layers: Sequence[int]) -> None:
        """Takes effect from the next batch on. Positions that it has not seen read as zeros."""
        model = self._model
        givers = {NEXTN: architectures.NEXTN, LAST_OUTPUT: architectures.LAST_OUTPUT}
        needs = (givers.get(n, architectures.LAYER_INPUTS) for n in set(layers) - {self.final})
        if not all(model.file.architecture in giving for giving in needs):
            raise DistillError(
                f"llama.cpp does not give the hidden states of {model.name} "
                f"({model.file.architecture}), which this head reads. Use a plain draft."
            )
        if not all(LAST_OUTPUT <= layer <= self.final for layer in layers):
            raise ValueError(f"{model.name} does not have all of the layers {layers}")
        for layer in set(layers) - set(self._kept):
            width = model.setting("embedding_length")
            if layer == NEXTN:
                llama_cpp.llama_set_embeddings_nextn(self._handle, True, False)
                width = llama_cpp.llama_model_n_embd_out(llama_cpp.llama_get_model(self._handle))
            elif layer != self.final:
                llama_cpp.llama_set_embeddings_layer_inp(self._handle, self._number(layer), True)
            self._kept[layer] = np.zeros((self._size, width), np.float32)
        self.layers = layers

    @property
    def needs_logits(self) -> bool:
        return self.final in self._kept

    def expect(self, all_logits: bool) -> None:
        """Call before each batch."""
        if self.needs_logits and all_logits != self._final_shown:
            llama_cpp.llama_set_embeddings(self._handle, all_logits)
            self._final_shown = all_logits

    def of_batch(self, count: int) -> np.ndarray:
        """Gives the last batch's states, as [count, layers x width]."""
        return np.hstack([self._entering(layer, count) for layer in self.layers])

    def at(self, layers: Sequence[int], start: int, end: int) -> np.ndarray:
        """Gives these positions' states, as [positions, layers x width]."""
        return np.concatenate([self._kept[layer][start:end] for layer in layers], 1)

    def up_to(self, end: int) -> dict[int, np.ndarray]:
        """Gives a view of each watched layer's first positions."""
        return {layer: kept[:end] for layer, kept in self._kept.items()}

    def keep(self, rows: slice, position: int) -> None:
        """These rows of the last batch stand from `position` on."""
        for layer, kept in self._kept.items():
            states = self._entering(layer, rows.stop)[rows]
            kept[position : position + len(states)] = states

    def forget(self, start: int, end: int) -> None:
        for kept in self._kept.values():
            kept[start:end] = 0

    def _number(self, layer: int) -> int:
        return self.final if layer == LAST_OUTPUT else layer

    def _entering(self, layer: int, count: int) -> np.ndarray:
        width = self._kept[layer].shape[1]
        if layer == NEXTN:
            return as_rows(llama_cpp.llama_get_embeddings_nextn(self._handle), count, width)
        if layer != self.final:
            states = llama_cpp.llama_get_embeddings_layer_inp(self._handle, self._number(layer))
            return as_rows(states, count, width)
        if self._final_shown:
            return as_rows(llama_cpp.llama_get_embeddings(self._handle), count, width)
        return np.zeros((count, width), np.float32)
