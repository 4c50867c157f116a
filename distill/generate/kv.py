"""These KV caches serve sequences that advance together."""

import torch
from torch import Tensor
from torch.nn import functional

from distill.compute.attention import visibility
from distill.compute.device import compute_dtype
from distill.families.shape import Shape

_PAGE = 32


class DenseKV:
    """Suits GPUs. After `advance`, `attend` takes [sequences, heads, fed, head size]."""

    def __init__(self, shape: Shape, count: int, length: int, device: torch.device) -> None:
        dims = (shape.layers, 2, count, shape.kv_heads, length, shape.head_size)
        self._kv = torch.empty(dims, dtype=compute_dtype(device), device=device)
        self._shape = shape

    def advance(self, count: int, start: int, end: int) -> None:
        self._count = count
        self._start = start
        self._end = end
        self._visible: dict[int, Tensor] = {
            window: visibility(start, end, window, self._kv.device)
            for window in {0, self._shape.window}
            if window or end - start > 1
        }

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = self._kv[layer, :, : self._count, :, : self._end]
        keys[:, :, self._start :] = k
        values[:, :, self._start :] = v
        visible = self._visible.get(self._shape.window_at(layer))
        return functional.scaled_dot_product_attention(
            q.to(keys.dtype), keys, values, visible, enable_gqa=True
        ).float()

    def copy(self, source: int, rows: slice) -> None:
        used = self._kv[..., : self._end, :]
        used[:, :, rows] = used[:, :, source, None]


class RowSumKV:
    """Suits CPUs, where attention over a few queries is bound by memory.

    Both of its products are weighted sums of rows, and `embedding_bag` does those on float16 tables
    three times as fast as torch's attention does on float32. Keys are stored transposed, in pages.
    """

    def __init__(self, shape: Shape, count: int, length: int, device: torch.device) -> None:
        pages = -(-length // _PAGE)
        size = shape.head_size
        outer = (shape.layers, count, shape.kv_heads)
        self._keys = torch.empty(*outer, pages, size, _PAGE, dtype=torch.half)
        self._values = torch.empty(*outer, length, size, dtype=torch.half)
        # Softmax ignores a shift common to all keys; without one, large biases would swamp float16.
        self._shifts: dict[int, Tensor] = {}
        self._shape = shape

    def advance(self, count: int, start: int, end: int) -> None:
        _, _, kv_heads, pages, size, _ = self._keys.shape
        self._count = count
        self._start = start
        self._end = end
        self._pages = -(-end // _PAGE)
        self._new = torch.arange(start, end)
        owner = torch.arange(count * kv_heads, dtype=torch.int32)[:, None]  # of each query
        owner = owner.repeat_interleave(self._shape.group * (end - start), 0)
        key_rows = torch.arange(self._pages * size, dtype=torch.int32)
        self._key_rows = (owner * pages * size + key_rows).view(-1, size)
        self._value_rows = owner * self._values.shape[3] + torch.arange(end, dtype=torch.int32)
        self._hidden = {size: ~visibility(start, end, size) for size in {0, self._shape.window}}

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys = self._keys[layer]
        values = self._values[layer]
        size = q.shape[-1]
        k = k - self._shifts.setdefault(layer, k[:1, :, :1].clone())
        keys[: self._count, :, self._new // _PAGE, :, self._new % _PAGE] = k.half().permute(
            2, 0, 1, 3
        )
        values[: self._count, :, self._start : self._end] = v
        queries = (q * size**-0.5).half()[..., None, :].expand(-1, -1, -1, self._pages, -1)
        scores = _row_sums(keys, self._key_rows, queries).view(*q.shape[:3], -1)[..., : self._end]
        hidden = self._hidden[self._shape.window_at(layer)]
        attention = scores.float().masked_fill_(hidden, -torch.inf).softmax(-1)
        return _row_sums(values, self._value_rows, attention.half()).view(q.shape).float()

    def copy(self, source: int, rows: slice) -> None:
        for used in (self._keys[:, :, :, : self._pages], self._values[:, :, :, : self._end]):
            used[:, rows] = used[:, source, None].clone()


def _row_sums(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    weights = weights.reshape(rows.shape)
    return functional.embedding_bag(
        rows, table.flatten(0, -2), mode="sum", per_sample_weights=weights
    )
