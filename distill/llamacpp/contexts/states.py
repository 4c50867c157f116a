"""Keeps a model's hidden states, for drafts that read them."""

import ctypes
from collections.abc import Container, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import llama_cpp
import numpy as np

from distill.formats.gguf_file import GGUFFile
from distill.llamacpp.bindings import architectures
from distill.llamacpp.contexts.layout import Layout
from distill.llamacpp.model import Model
from distill.util.errors import DistillError

if TYPE_CHECKING:
    from distill.llamacpp.contexts.graph import GraphReader

# These stand where a layer's number would, for two states that only some architectures give.
NEXTN = -1  # what a multi-token head reads
LAST_OUTPUT = -2  # what leaves the last layer

_LEAVING = "l_out-{}"  # the node that leaves a layer
_NORMED = "result_norm"


class Outline(NamedTuple):
    """A head must know this much of its target."""

    architecture: str
    width: int
    depth: int


def outline_of(file: GGUFFile) -> Outline:
    return Outline(file.architecture, file.setting("embedding_length"), file.depth)


def hides_layers(architecture: str) -> bool:
    """Stock llama.cpp then runs no head that reads them. We read all but the first's input."""
    return architecture not in architectures.LAYER_INPUTS


def graph_reader(
    params: llama_cpp.llama_context_params, file: GGUFFile, layout: Layout
) -> "GraphReader | None":
    """Gives a context with these `params` one, if its `layout` needs that."""
    architecture, width, depth = outline_of(file)
    if layout.scores and not (layout.shows_layers and hides_layers(architecture)):
        return None
    from distill.llamacpp.contexts.graph import GraphReader  # Numba is slow to import.

    reader = GraphReader(params, width, depth)
    if not layout.scores:
        reader.watch(_NORMED, is_last=True)
    return reader


def unreadable_layers(
    layers: Sequence[int], width: int, target: Outline, with_last: Container[str]
) -> list[str]:
    """Says why a head can't read these. Architectures `with_last` have one past the last layer."""
    architecture, own_width, depth = target
    is_hidden = hides_layers(architecture)
    if architecture in architectures.UNSEEN_LAYERS:
        return [f"llama.cpp does not give the hidden states of a {architecture} model"]
    end = depth + (architecture in with_last)
    if layers and width == own_width and all(is_hidden <= layer < end for layer in layers):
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


class Taps:
    """Gives what entered the watched layers in a context's last pass.

    One past the last layer stands for what the head reads. Every architecture gives that, but only
    for a pass that has logits in all of its rows; it is zero for any other.
    """

    def __init__(
        self, handle: llama_cpp.llama_context_p, model: Model, graph: "GraphReader | None"
    ) -> None:
        self._handle = handle
        self._graph = graph
        self._model = model
        self.layers: dict[int, int] = {}  # the width of each that is watched
        self.final: int = model.file.depth
        self._final_shown = False

    def watch(self, layers: Sequence[int]) -> None:
        """Takes effect from the next pass on."""
        model = self._model
        givers = {NEXTN: architectures.NEXTN, LAST_OUTPUT: architectures.LAST_OUTPUT}
        inner = (n for n in layers if n != self.final and not (self._graph and n > 0))
        needs = (givers.get(n, architectures.LAYER_INPUTS) for n in inner)
        if not all(model.file.architecture in giving for giving in needs):
            raise self._refusal()
        if not all(LAST_OUTPUT <= layer <= self.final for layer in layers):
            raise ValueError(f"{model.name} does not have all of the layers {layers}")
        for layer in set(layers) - set(self.layers):
            width = model.setting("embedding_length")
            if layer == NEXTN:
                llama_cpp.llama_set_embeddings_nextn(self._handle, True, False)
                width = llama_cpp.llama_model_n_embd_out(llama_cpp.llama_get_model(self._handle))
            elif layer != self.final and self._graph:
                self._graph.watch(_LEAVING.format(layer - 1))
            elif layer != self.final:
                llama_cpp.llama_set_embeddings_layer_inp(self._handle, self._number(layer), True)
            self.layers[layer] = width

    @property
    def needs_logits(self) -> bool:
        return self.final in self.layers

    def expect(self, all_logits: bool) -> None:
        """Call before each pass."""
        if self._graph:
            self._graph.clear()
        if self.needs_logits and all_logits != self._final_shown:
            llama_cpp.llama_set_embeddings(self._handle, all_logits)
            self._final_shown = all_logits

    def rows(self, layer: int, rows: slice) -> np.ndarray:
        """Gives a view, valid until the next pass."""
        width = self.layers[layer]
        if layer == NEXTN:
            states = llama_cpp.llama_get_embeddings_nextn(self._handle)
        elif layer != self.final and self._graph:
            if len(seen := self._graph.rows(_LEAVING.format(layer - 1))) < rows.stop:
                raise self._refusal()
            return seen[rows]
        elif layer != self.final:
            states = llama_cpp.llama_get_embeddings_layer_inp(self._handle, self._number(layer))
        elif self._final_shown:
            states = llama_cpp.llama_get_embeddings(self._handle)
        else:
            return np.zeros((rows.stop - rows.start, width), np.float32)
        return as_rows(states, rows.stop, width)[rows]

    def unscored(self, rows: slice) -> np.ndarray:
        """Gives a view of what the output matrix would have read, where a pass ends before it."""
        assert self._graph
        return self._graph.rows(_NORMED)[rows]

    def _refusal(self) -> DistillError:
        return DistillError(
            f"llama.cpp does not give the hidden states of {self._model.name} "
            f"({self._model.file.architecture}), which this head reads. Use a plain draft."
        )

    def _number(self, layer: int) -> int:
        return self.final if layer == LAST_OUTPUT else layer


class States:
    """Keeps a slot's states for its draft, from position `first` on, in a ring of `size`."""

    def __init__(self, taps: Taps, size: int) -> None:
        self.first = self._end = 0
        self._taps = taps
        self._size = size
        self._rings: dict[int, np.ndarray] = {}

    @property
    def bytes(self) -> int:
        return sum(ring[: self._end].nbytes for ring in self._rings.values())

    def at(self, layers: Sequence[int], start: int, end: int) -> np.ndarray:
        """Gives [positions, layers x width]. A position that it does not have reads as zeros."""
        positions = np.arange(start, end)
        states = np.hstack([self._ring(layer)[positions % self._size] for layer in layers])
        if start < self.first or end > self._end:
            states[(positions < self.first) | (positions >= self._end)] = 0
        return states

    def keep(self, rows: slice, position: int) -> None:
        """These rows of the last pass stand from `position` on."""
        if not (self._size and self._taps.layers):
            return
        end = position + rows.stop - rows.start
        for layer in self._taps.layers:
            self._ring(layer)[np.arange(position, end) % self._size] = self._taps.rows(layer, rows)
        first = self.first if self.first <= position <= self._end else position
        self.first, self._end = max(first, end - self._size), end

    def forget(self, start: int) -> None:
        self.first, self._end = min(self.first, start), min(self._end, start)

    def copy(self) -> "States":
        made = States(self._taps, self._size)
        made.first, made._end = self.first, self._end
        for layer, ring in self._rings.items():
            made._ring(layer)[: self._end] = ring[: self._end]
        return made

    def _ring(self, layer: int) -> np.ndarray:
        if layer not in self._rings:
            self._rings[layer] = np.zeros((self._size, self._taps.layers[layer]), np.float32)
        return self._rings[layer]
