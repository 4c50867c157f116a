"""Runs a model of any architecture as if some of its layers were gone, without a copy of it.

Those layers still run, and the stream that leaves them is replaced by the one that entered.
"""

import ctypes
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llama_cpp
import numpy as np

from distill.llamacpp.bindings import ggml
from distill.llamacpp.contexts import Context, Slot
from distill.llamacpp.contexts.layout import BATCH
from distill.llamacpp.model import Model
from distill.util.errors import DistillError

_OUTPUTS = (b"l_out-", b"l_last-")
_FIRST_NORMS = (b"norm-0", b"attn_norm-0")  # The stream that enters layer 0 has no fixed name.


class Bypass:
    def __init__(self, model: Model, threads: int) -> None:
        self._dropped: Collection[int] = ()
        self._streams: dict[int, bytes] = {}  # by the layer that each left
        self._callback = llama_cpp.ggml_backend_sched_eval_callback(self._watch)
        # Python would swallow a Ctrl-C that arrived in a callback on the main thread.
        self._worker = ThreadPoolExecutor(1)
        self._slot = Slot(Context(model, BATCH, threads, adjust=self._attach), 0)

    def logits(self, tokens: list[int], dropped: Collection[int] = ()) -> np.ndarray:
        """Gives a row for each token, valid until the next call."""
        self._slot.rewind(0)
        self._dropped = dropped
        self._streams.clear()
        logits = self._worker.submit(self._slot.feed, tokens, len(tokens)).result()
        if missed := [layer for layer in dropped if layer not in self._streams]:
            raise DistillError(
                f"llama.cpp does not show what enters and leaves layer {min(missed)} of a "
                f"{self._slot.model.file.architecture}, so it can't be dropped. Use another model."
            )
        return logits

    def _attach(self, context: Context) -> None:
        self._workspace = context.workspace
        context.params.cb_eval = self._callback

    def _watch(self, address: int, asking: bool, _: object) -> bool:
        node: Any = ctypes.cast(address, ctypes.POINTER(ggml.RawTensor))
        name = node.contents.name
        if asking and self._workspace:
            self._workspace.take_over(node)
        if name in _FIRST_NORMS and 0 in self._dropped and -1 not in self._streams:
            if not asking:
                self._streams[-1] = ggml.download(node.contents.src[0])
            return True
        number = name.rpartition(b"-")[2]
        if not (name.startswith(_OUTPUTS) and number.isdigit()):
            return False
        layer = int(number)
        if asking:
            return layer in self._dropped or layer + 1 in self._dropped
        if layer not in self._dropped:
            self._streams[layer] = ggml.download(address)
        elif (entered := self._streams.get(layer - 1)) and ggml.upload(address, entered):
            self._streams[layer] = entered
        return True
