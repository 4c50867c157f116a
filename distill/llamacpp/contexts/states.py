"""Gives the hidden states of a model's last pass, for drafts that read them."""

import ctypes
import weakref
from collections.abc import Container, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import llama_cpp
import numpy as np

from distill.formats.gguf_file import GGUFFile
from distill.llamacpp.bindings import architectures
from distill.llamacpp.contexts.layout import Layout
from distill.llamacpp.contexts.passes import Passes, together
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


class Reader(Protocol):
    def catch_up(self) -> Passes[None]:
        """Reads the states that the next pass will overwrite."""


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
    address = ctypes.addressof(pointer.contents)
    return _view(address, count, width, owner) if owner else _kept_view(address, count, width)


def _view(address: int, count: int, width: int, owner: object = None) -> np.ndarray:
    floats: Any = _floats(count * width).from_address(address)
    floats.owner = owner  # whose memory it is, if the array must keep that alive
    return np.frombuffer(floats, np.float32).reshape(count, width)


# Making either of these takes as long as a guess does.
_floats = lru_cache(256)(lambda count: ctypes.c_float * count)
_kept_view = lru_cache(256)(_view)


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
        self.on_gpu = False  # The states stay there, and each pass overwrites them.
        self.readers: weakref.WeakSet[Reader] = weakref.WeakSet()  # They read those in time.

    def watch(self, layers: Sequence[int]) -> None:
        """Takes effect from the next pass on."""
        model = self._model
        self._leave_on_gpu(False)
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

    def hand_to(self, head: llama_cpp.llama_context_p, layers: list[int]) -> None:
        """Leaves the states on the GPU, if this head can read them there, and reads them all."""
        in_order = sorted(self.layers, key=self._number)
        if layers == in_order and not self._graph and not {NEXTN, self.final} & set(layers):
            self._leave_on_gpu(True)
            self._leave_on_gpu(llama_cpp.llama_supports_embd_row(head))

    def _leave_on_gpu(self, on_gpu: bool) -> None:
        if on_gpu != self.on_gpu:
            llama_cpp.llama_set_embeddings_layer_inp_dev(self._handle, on_gpu)
            self.on_gpu = on_gpu
            self.readers.clear()

    @property
    def needs_logits(self) -> bool:
        return self.final in self.layers

    def expect(self, all_logits: bool) -> None:
        """Call before each pass."""
        if self.on_gpu:
            together([reader.catch_up() for reader in self.readers])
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
