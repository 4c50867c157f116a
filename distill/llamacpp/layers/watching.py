"""Shows the nodes of a model's graph to Python, which may read and change their results."""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import llama_cpp
import numpy as np
from gguf import GGMLQuantizationType

from distill.llamacpp.bindings import ggml
from distill.llamacpp.contexts import Context, Slot
from distill.llamacpp.contexts.layout import BATCH
from distill.llamacpp.model import Model


class Node:
    def __init__(self, address: int) -> None:
        self._address = address
        self._raw = ggml.RawTensor.from_address(address)
        self.name: str = self._raw.name.decode(errors="replace")
        self.kind, _, number = self.name.rpartition("-")
        self.layer = int(number) if number.isdecimal() else None

    def source(self, number: int) -> "Node | None":
        return Node(address) if (address := self._raw.src[number]) else None

    def read(self) -> np.ndarray:
        """Gives its numbers in four dimensions, outermost first. It may be a view of another."""
        raw = self._raw
        kind = np.int32 if raw.type == GGMLQuantizationType.I32 else np.float32
        data = bytearray(ggml.download(self._address))
        return np.ndarray(raw.ne[::-1], kind, data, strides=raw.nb[::-1])

    def write(self, values: np.ndarray) -> bool:
        """Says whether they were of its size."""
        return ggml.upload(self._address, values.tobytes())


Handler = Callable[[Node], None]


class Watcher(Protocol):
    def handler(self, node: Node) -> Handler | None:
        """Gives what is to be called once this node has been computed, if anything."""


class Watched:
    """Runs texts of up to one batch, each from an empty cache."""

    def __init__(self, model: Model, threads: int) -> None:
        self.model = model
        self._watchers: Sequence[Watcher] = ()
        self._handlers: list[Handler] = []
        self._fault: Exception | None = None
        self._callback = llama_cpp.ggml_backend_sched_eval_callback(self._watch)
        # Python would swallow a Ctrl-C that arrived in a callback on the main thread.
        self._worker = ThreadPoolExecutor(1)
        self._slot = Slot(Context(model, BATCH, threads, adjust=self._attach), 0)

    def logits(self, tokens: list[int], *watchers: Watcher) -> np.ndarray:
        """Gives a row for each token, valid until the next call."""
        self._slot.rewind(0)
        self._watchers, self._fault = watchers, None
        logits = self._worker.submit(self._slot.feed, tokens, len(tokens)).result()
        self._watchers = ()
        if self._fault:
            raise self._fault
        return logits

    def _attach(self, context: Context) -> None:
        self._workspace = context.workspace
        context.params.cb_eval = self._callback

    def _watch(self, address: int, asking: bool, _: object) -> bool:
        try:
            if asking and self._workspace:
                self._workspace.take_over(ctypes.c_void_p(address))
            if not self._watchers:
                return False
            node = Node(address)
            if asking:
                self._handlers = [h for own in self._watchers if (h := own.handler(node))]
                return bool(self._handlers)
            for handler in self._handlers:
                handler(node)
        except Exception as error:  # It would be lost in llama.cpp.
            self._fault = self._fault or error
        return True
