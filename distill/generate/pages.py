"""Keeps keys and values in pages, so that a sequence costs only its own length to hold and read.

Each page is attended to apart, and a sequence's softmax is then put together from its pages', as in
flash decoding. No shape depends on a value that is on the device.
"""

from collections.abc import Callable, Sequence
from heapq import heappop, heappush

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from distill.compute.device import compute_dtype
from distill.families.shape import Shape

PAGE = 128  # cells

# It takes a layer, and q, k and v as [tokens, heads, head size], with their positions applied.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
Owned = list[int]  # a sequence's pages, in order


class Pages:
    def __init__(self, shape: Shape, count: int, device: torch.device) -> None:
        self._shape = shape
        self._count = count
        self._device = device
        self._free = list(range(count))  # The lowest go first, since all up to the last are read.
        self._layers: dict[int, Tensor] = {}
        self._windows = {shape.window_at(layer) for layer in range(shape.layers)}

    def resize(self, owned: Owned, cells: int) -> None:
        while len(owned) * PAGE < cells:
            owned.append(heappop(self._free))
        while (len(owned) - 1) * PAGE >= cells:
            heappush(self._free, owned.pop())

    def reading(self, owned: Sequence[Owned], lengths: list[int]) -> tuple[Tensor, Attend]:
        """Gives the positions and the attention of prompts that are laid end to end."""
        spans = list(map(np.arange, lengths))
        places = [np.array(own)[span // PAGE] for own, span in zip(owned, spans, strict=True)]
        positions, pages = (self._send(np.concatenate(parts)) for parts in (spans, places))
        rows = torch.arange(len(positions), device=self._device)
        starts = rows - positions
        causal = (rows <= rows[:, None]) & (rows >= starts[:, None])
        visible = {w: causal & (rows > rows[:, None] - w) if w else causal for w in self._windows}

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            dtype = self._store(layer, pages, positions % PAGE, k, v).dtype
            k, v = (x.repeat_interleave(self._shape.group, 1) for x in (k, v))
            mask = visible[self._shape.window_at(layer)].to(q.device)
            q, k, v = (x.to(dtype).transpose(0, 1)[None] for x in (q, k, v))
            return functional.scaled_dot_product_attention(q, k, v, mask)[0].transpose(0, 1).float()

        return positions, attend

    def stepping(self, owned: Sequence[Owned]) -> Callable[[Tensor], Attend]:
        """Gives the attention of a step, in which each sequence has one token at some position."""
        table = np.zeros((len(owned), max(map(len, owned))), int)
        # An unused page belongs to the first sequence, beyond any position that it reaches.
        owner = np.zeros(max(map(max, owned)) + 1, int)
        first = np.full(len(owner), self._count * PAGE)
        for row, own in enumerate(owned):
            table[row, : len(own)] = own
            owner[own], first[own] = row, PAGE * np.arange(len(own))
        tables, owners, cells = map(self._send, (table, owner, first[:, None] + np.arange(PAGE)))

        def at(positions: Tensor) -> Attend:
            pages, offsets = tables.gather(1, positions[:, None] // PAGE)[:, 0], positions % PAGE
            behind = (positions[owners, None] - cells)[:, None, None]
            hidden = {w: (behind < 0) | (behind >= w) if w else behind < 0 for w in self._windows}

            def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
                keys, values = self._store(layer, pages, offsets, k, v)[:, : len(owner)]
                mask = hidden[self._shape.window_at(layer)]
                return _paged(q, keys, values, owners.to(q.device), mask.to(q.device))

            return attend

        return at

    def _send(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array).to(self._device)

    def _store(self, layer: int, pages: Tensor, offsets: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Gives the layer's keys and values, which lie on the device that computes it."""
        if layer not in self._layers:
            dims = 2, self._count, self._shape.kv_heads, PAGE, self._shape.head_size
            self._layers[layer] = k.new_zeros(dims, dtype=compute_dtype(k.device))
        kept = self._layers[layer]
        pages, offsets = pages.to(k.device), offsets.to(k.device)
        kept[:, pages, :, offsets] = torch.stack([k, v], 1).to(kept.dtype)
        return kept


def _paged(q: Tensor, keys: Tensor, values: Tensor, owners: Tensor, hidden: Tensor) -> Tensor:
    """`keys` and `values` are [pages, key heads, cells, head size]."""
    queries = (q * q.shape[-1] ** -0.5).to(keys.dtype).unflatten(1, (keys.shape[1], -1))
    scores = _product(queries[owners], keys.mT).masked_fill_(hidden, -torch.inf)
    peaks = scores.new_full((*queries.shape[:-1], 1), -torch.inf)
    own = scores.amax(-1, keepdim=True)
    peaks.scatter_reduce_(0, owners[:, None, None, None].expand_as(own), own, "amax")
    weights = scores.sub_(peaks[owners]).exp_()
    totals = torch.zeros_like(peaks).index_add_(0, owners, weights.sum(-1, keepdim=True))
    parts = _product(weights.to(values.dtype), values)
    return (parts.new_zeros(queries.shape).index_add_(0, owners, parts) / totals).flatten(1, 2)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Gives float32, since bfloat16 is too coarse for a large score."""
    flat = a.flatten(0, 1), b.flatten(0, 1)
    product = torch.bmm(*flat) if a.dtype == torch.float32 else torch.bmm(*flat, torch.float32)
    return product.unflatten(0, a.shape[:2])
