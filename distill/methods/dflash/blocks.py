"""Runs many blocks of a DSpark draft over a batch of text, each as it will run when it drafts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from distill.compute.attention import Rotation
from distill.compute.block import Tensors, normalise
from distill.compute.device import is_cpu, to_device
from distill.families.shape import Shape
from distill.train.attention import attend
from distill.train.batches import Batch

_TOGETHER = 48, 512  # blocks attend in one call, on a CPU and on a GPU


@dataclass(frozen=True)
class Blocks:
    """Each starts at one of the batch's rows, its anchor, and has so many places."""

    batch: Batch
    anchors: np.ndarray
    lengths: np.ndarray

    @cached_property
    def starts(self) -> np.ndarray:
        return np.append(0, self.lengths.cumsum())

    @cached_property
    def places(self) -> np.ndarray:
        """The blocks lie end to end. This has the place of each of their rows."""
        return np.arange(self.starts[-1]) - self.starts[:-1].repeat(self.lengths)

    @cached_property
    def rows(self) -> np.ndarray:
        """Gives the batch's row for each place. It has the token before the one to guess."""
        return self.anchors.repeat(self.lengths) + self.places

    def groups(self, most: int) -> list[slice]:
        """Parts the blocks into runs of one sample each."""
        firsts = self.anchors - self.batch.positions[self.anchors]
        starts = np.flatnonzero((np.arange(len(firsts)) - firsts.searchsorted(firsts)) % most == 0)
        return list(map(slice, starts, [*starts[1:], len(firsts)]))


def run_blocks(
    shape: Shape, tensors: Tensors, blocks: Blocks, x: Tensor, context: Tensor
) -> Tensor:
    """Takes each place's embedding and each row's fused state. Gives each place's last state."""
    positions = blocks.batch.positions
    rotate = Rotation(shape, to_device(np.append(positions, positions[blocks.rows]), x.device))
    rotate_own = rotate.at(torch.arange(len(x), device=x.device) + len(context))
    for layer in range(shape.layers):
        own = {name: tensors[f"{layer}.{name}"] for name in shape.block_tensors()}
        normed = normalise(x, shape, own, "attn_norm").to(context.dtype)
        both = torch.cat([context, normed])
        q, k, v = (
            (inputs @ own[f"{name}.weight"].T).unflatten(1, (shape.heads, -1))
            for name, inputs in zip("qkv", (normed, both, both), strict=True)
        )
        q = rotate_own(normalise(q.float(), shape, own, "q_norm")).to(v.dtype)
        k = rotate(normalise(k.float(), shape, own, "k_norm")).to(v.dtype)
        x = x + _attended(q, k, v, blocks, shape.window_at(layer)).flatten(1) @ own["o.weight"].T
        inner = normalise(x, shape, own, "ffn_norm").to(v.dtype)
        gate, up = (inner @ own[f"{name}.weight"].T for name in ("gate", "up"))
        x = x + (functional.silu(gate) * up) @ own["down.weight"].T
    return x


def _attended(q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, window: int) -> Tensor:
    """A place sees the context before its anchor, and its own block up to itself."""
    batch, device = blocks.batch, q.device
    anchors = blocks.rows - blocks.places
    seen, masks = [], []
    for group in blocks.groups(_TOGETHER[not is_cpu(device)]):
        own = np.arange(blocks.starts[group.start], blocks.starts[group.stop])
        first, last = blocks.anchors[group][[0, -1]]
        text = np.arange(first - min(batch.positions[first], window or first), last)
        anchor, row = (to_device(x[own, None], device) for x in (anchors, blocks.rows))
        key = to_device(text, device)
        in_text = (key < anchor) & (row - key < (window or len(batch.positions)))
        masks.append(torch.cat([in_text, (anchor == anchor.T) & (row >= row.T)], 1))
        seen.append(np.append(text, len(batch.positions) + own))
    # One gather serves all groups. A slice for each would have a gradient as large as the batch.
    index = to_device(np.concatenate(seen), device)
    keys, values = (x.index_select(0, index).split([*map(len, seen)]) for x in (k, v))
    parts = zip(q.split([*map(len, masks)]), keys, values, masks, strict=True)
    return torch.cat([attend(*part) for part in parts])
