"""Runs a model of any architecture as if some layers or experts were gone, without a copy of it.

Those layers still run, and the stream that leaves them is replaced by the one that entered. Those
experts get a score with which the router never picks them.
"""

from collections.abc import Collection

import numpy as np

from distill.llamacpp.layers.experts import Kept
from distill.llamacpp.layers.watching import Handler, Node, Watched, Watcher
from distill.llamacpp.model import Model
from distill.util.errors import DistillError

LAYER_OUTPUTS = ("l_out", "l_last")

_FIRST_NORMS = ("norm-0", "attn_norm-0")  # The stream that enters layer 0 has no fixed name.
_SCORES = ("ffn_moe_logits", "ffn_moe_logits_biased", "ffn_moe_probs_biased")
_NEVER = -1e30


class Bypass:
    def __init__(self, model: Model, threads: int) -> None:
        self.model = model
        self._watched = Watched(model, threads)

    def logits(
        self,
        tokens: list[int],
        dropped: Collection[int] = (),
        experts: Kept | None = None,
        *others: Watcher,
    ) -> np.ndarray:
        """Gives a row for each token, valid until the next call."""
        skipping = _Skipping(dropped)
        watchers = [*others, *[skipping] * bool(dropped), *([_Masking(experts)] if experts else [])]
        logits = self._watched.logits(tokens, *watchers)
        if missed := [layer for layer in dropped if layer not in skipping.streams]:
            raise DistillError(
                f"llama.cpp does not show what enters and leaves layer {min(missed)} of a "
                f"{self.model.file.architecture}, so it can't be dropped. Use another model."
            )
        return logits


class _Skipping:
    def __init__(self, dropped: Collection[int]) -> None:
        self.streams: dict[int, np.ndarray] = {}  # by the layer that each left
        self._dropped = dropped

    def handler(self, node: Node) -> Handler | None:
        if node.name in _FIRST_NORMS and 0 in self._dropped and -1 not in self.streams:
            return self._entered
        if node.kind not in LAYER_OUTPUTS or node.layer is None:
            return None
        return self._left if {node.layer, node.layer + 1} & set(self._dropped) else None

    def _entered(self, node: Node) -> None:
        if source := node.source(0):
            self.streams[-1] = source.read()

    def _left(self, node: Node) -> None:
        assert node.layer is not None
        if node.layer not in self._dropped:
            self.streams[node.layer] = node.read()
        elif (entered := self.streams.get(node.layer - 1)) is not None and node.write(entered):
            self.streams[node.layer] = entered


class _Masking:
    def __init__(self, kept: Kept) -> None:
        self._kept = kept

    def handler(self, node: Node) -> Handler | None:
        return self._mask if node.kind in _SCORES and node.layer in self._kept else None

    def _mask(self, node: Node) -> None:
        assert node.layer is not None
        scores, kept = node.read(), list(self._kept[node.layer])
        masked = np.full_like(scores, _NEVER)
        masked[..., kept] = scores[..., kept]
        node.write(masked)
