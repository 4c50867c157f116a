"""Runs an EAGLE-3 head's block for several guesses in a row, as it will run when it drafts."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from distill.compute.attention import Rotation
from distill.compute.block import Tensors, normalise, standardise
from distill.compute.device import to_device
from distill.methods.eagle3.layout import Eagle3Shape
from distill.train.attention import attend, attend_within
from distill.train.batches import Batch

_QUERIES = 512  # Their mask is held at once.


class Unroll:
    """A slot is a row of the batch, and starts a chain of guesses after that row's token.

    A chain's later steps see the text up to its slot, and the chain's own earlier steps. The
    block's `input_gains` are those of the two input norms, less what `q`, `k` and `v` have.
    """

    def __init__(self, shape: Eagle3Shape, block: Tensors, batch: Batch) -> None:
        self._shape = shape
        self._block = block
        self._batch = batch
        self._qkv = torch.cat([block[f"{name}.weight"] for name in "qkv"])
        self._text: list[tuple[Tensor, Tensor]] = []  # each sample's keys and values
        self._chain: list[tuple[np.ndarray, Tensor, Tensor]] = []  # slots, keys and values

    def step(
        self, embedded: Tensor, states: Tensor, slots: np.ndarray, wanted: np.ndarray
    ) -> Tensor:
        """Takes [slots, width], and gives the `wanted` rows. The first step has every slot."""
        shape, block, device = self._shape, self._block, states.device
        both = torch.cat([standardise(x.float(), shape) for x in (embedded, states)], -1)
        x = states.float()
        if shape.norm_before_residual:
            x = both[:, shape.hidden :] * block["state_norm.weight"]
        qkv = (both * block["input_gains"] @ self._qkv.T).unflatten(-1, (-1, shape.head_size))
        q, k, v = qkv.split([shape.heads, shape.kv_heads, shape.kv_heads], 1)
        depth = len(self._chain) + bool(self._text)
        rotate = Rotation(shape, to_device(self._batch.positions[slots] + depth, device))
        q, k = (rotate(part).to(v.dtype) for part in (q, k))
        heads = self._attend_later(q, k, v, slots) if depth else self._attend_first(q, k, v)
        if len(wanted) < len(slots):
            x, heads = (own.index_select(0, to_device(wanted, device)) for own in (x, heads))
        x = x + heads.flatten(1) @ block["o.weight"].T
        inner = normalise(x, shape, block, "ffn_norm").to(v.dtype)
        gate, up = (inner @ block[f"{name}.weight"].T for name in ("gate", "up"))
        return x + (functional.silu(gate) * up) @ block["down.weight"].T

    def _attend_first(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        lengths = self._batch.lengths
        self._text = list(zip(k.split(lengths), v.split(lengths), strict=True))
        return attend_within(q, k, v, lengths)

    def _attend_later(self, q: Tensor, k: Tensor, v: Tensor, slots: np.ndarray) -> Tensor:
        self._chain.append((slots, k, v))
        positions = self._batch.positions[slots]
        samples = np.cumsum(self._batch.lengths).searchsorted(slots, "right")
        starts = np.flatnonzero(
            (np.arange(len(slots)) - samples.searchsorted(samples)) % _QUERIES == 0
        )
        sizes = np.diff(starts, append=len(slots)).tolist()
        chain = []  # Each step's keys and values, in the same groups as the queries.
        for own, *tensors in self._chain:
            at = to_device(own.searchsorted(slots), q.device)
            chain.append([x.index_select(0, at).split(sizes) for x in tensors])
        outputs = []
        for group, (start, queries) in enumerate(zip(starts, q.split(sizes), strict=True)):
            own = positions[start:][: len(queries)]
            seen = int(own[-1]) + 1
            keys, values = (
                torch.cat([text[:seen], *(step[kind][group] for step in chain)])
                for kind, text in enumerate(self._text[samples[start]])
            )
            places = to_device(own, q.device)[:, None]
            in_text = torch.arange(seen, device=q.device) <= places
            visible = torch.cat([in_text, *[places == places.T] * len(chain)], 1)
            outputs.append(attend(queries, keys, values, visible))
        return torch.cat(outputs)
