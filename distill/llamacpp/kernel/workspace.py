"""Holds what one context needs to run on the kernel, and answers the compiled code's questions."""

import ctypes
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_bool, c_int64, c_void_p
from functools import partial
from typing import Any

import llama_cpp
import numpy as np
from gguf import GGMLQuantizationType

from distill.kernel import layout
from distill.kernel.building import entry
from distill.kernel.kinds import KINDS
from distill.llamacpp.bindings.ggml import RawTensor, on_threads
from distill.llamacpp.kernel.store import Store, aligned
from distill.util.errors import DistillError
from distill.util.progress import note_once

GRAPH, PRODUCTS = "distill.kernel.graph:", "distill.kernel.products:"
_TYPE_NAMES = {int(kind): kind.name for kind in GGMLQuantizationType}
_Question = ctypes.CFUNCTYPE(None, c_int64, c_int64, c_int64)
_open: "weakref.WeakValueDictionary[int, Workspace]" = weakref.WeakValueDictionary()


def product_unit(name: str) -> str | None:
    if name in layout.FLOATS:
        return f"distill.kernel.floats:{name}"
    return f"distill.kernel.typed:{name}" if name in layout.QUANTISED else None


def attention_unit(keys: str, values: str, is_flash: bool) -> str | None:
    unit = f"distill.kernel.attention.steps:{keys}-{values}-{'flash' if is_flash else 'plain'}"
    return unit if keys in layout.CACHES and values in layout.CACHES else None


class Workspace:
    """It must outlive its context's last batch."""

    def __init__(self, store: Store, threads: int) -> None:
        self.store = store
        self.threads = threads
        self._entry = partial(entry, store.kind)
        self._team = aligned(layout.team_bytes(threads))
        self._team[:] = 0
        self._routes = np.zeros(layout.ROUTES, layout.ROUTE)
        self._scratch = aligned(0)
        self._state = state = np.zeros((), layout.WORKSPACE)
        state["threads"], state["team"] = threads, self._team.ctypes.data
        state["routes"], state["collect"] = self._routes.ctypes.data, self._entry(GRAPH, "collect")
        for name, callback in _CALLBACKS.items():
            state[name] = ctypes.cast(callback, c_void_p).value
        self._address = state.ctypes.data
        callback_type = ctypes.CFUNCTYPE(c_bool, c_void_p, c_bool, c_void_p)
        self._take_over = callback_type(self._entry(GRAPH, "take_over"))
        _open[self._address] = self

    def attach(self, params: llama_cpp.llama_context_params) -> None:
        params.cb_eval = ctypes.cast(self._take_over, llama_cpp.ggml_backend_sched_eval_callback)
        params.cb_eval_user_data = c_void_p(self._address)

    def take_over(self, node: Any) -> None:
        """Puts one node of a graph of our own on the kernel. Call it with Ctrl-C held back."""
        self._take_over(node, True, self._address)

    def _route_product(self, address: int, place: int) -> None:
        weights, route = RawTensor.from_address(address), self._route_at(place)
        name = _TYPE_NAMES.get(weights.type, "")
        if not (unit := product_unit(name)):
            return
        if name in layout.QUANTISED:
            route["quantise"], route["tile"] = (self._entry(unit, n) for n in ("quantise", "tile"))
            route["panels"] = self.store.panels(weights, partial(self._pack, unit, address))
            route["group"] = layout.group_for(name, KINDS[self.store.kind].lanes)
            route["operation"] = self._entry(PRODUCTS, "multiply")
        elif weights.ne[0] % KINDS[self.store.kind].lanes == 0:
            route["panels"], route["operation"] = 0, self._entry(unit, "multiply")

    def _route_attention(self, form: int, place: int) -> None:
        keys, values, is_flash = form.to_bytes(3, "big")
        if unit := attention_unit(_TYPE_NAMES[keys], _TYPE_NAMES[values], bool(is_flash)):
            self._route_at(place)["operation"] = self._entry(unit, "attend")

    def _reserve(self, size: int, _: int) -> None:
        self._scratch = aligned(size)
        self._state["scratch"], self._state["scratch_bytes"] = self._scratch.ctypes.data, size

    def _pack(self, unit: str, weights: int, panels: int) -> None:
        job = np.array((self._address, weights, panels), layout.PACKING)
        on_threads(self._entry(unit, "pack"), job.ctypes.data, self.threads)

    def _route_at(self, address: int) -> np.void:
        return self._routes[(address - self._routes.ctypes.data) // layout.ROUTE.itemsize]


def _callback(method: Callable[[Workspace, int, int], None]) -> Any:
    """One that fails leaves the node to llama.cpp."""

    def answer(workspace: int, first: int, second: int) -> None:
        try:
            with suppress(MemoryError):
                method(_open[workspace], first, second)
        except DistillError as cause:
            note_once(f"A model will run slower, as part of our kernel can't be built: {cause}.")

    return _Question(answer)


def _give_way() -> Any:
    if os.name == "nt":
        return ctypes.CDLL("kernel32").SwitchToThread
    return ctypes.CDLL(None).sched_yield


_CALLBACKS = {
    "route_product": _callback(Workspace._route_product),
    "route_attention": _callback(Workspace._route_attention),
    "reserve": _callback(Workspace._reserve),
    "give_way": _give_way(),
}
