"""Runs many blocks of a block draft over a batch of text, each as it will run when it drafts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from distill.compute.attention import Rotation
from distill.compute.block import Tensors, normalise
from distill.compute.device import is_cpu, to_device
from distill.methods.dflash.layout import BlockShape
from distill.train.attention import attend
from distill.train.batches import Batch

_TOGETHER = 48, 512  # blocks attend in one call, on a CPU and on a GPU


@dataclass(frozen=True)
class Blocks:
    """Each starts at one of the batch's rows, its anchor, and has so many places.

    So many of the first places are `unread`, and give no guess.
    """

    batch: Batch
    anchors: np.ndarray
    lengths: np.ndarray
    unread: int = 0

    @cached_property
    def starts(self) -> np.ndarray:
        return np.append(0, self.lengths.cumsum())

    @cached_property
    def places(self) -> np.ndarray:
        """The blocks lie end to end. This has the place of each of their rows."""
        return np.arange(self.starts[-1]) - self.starts[:-1].repeat(self.lengths)

    @cached_property
    def anchor_rows(self) -> np.ndarray:
        return self.anchors.repeat(self.lengths)

    @cached_property
    def guessing(self) -> np.ndarray:
        """Lists the places that give a guess."""
        return np.flatnonzero(self.places >= self.unread)

    @cached_property
    def rows(self) -> np.ndarray:
        """Gives the batch's row for each guess. It has the token before the one to guess."""
        return (self.anchor_rows + self.places - self.unread)[self.guessing]

    def groups(self, most: int) -> list[slice]:
        """Parts the blocks into runs of one sample each."""
        firsts = self.anchors - self.batch.positions[self.anchors]
        starts = np.flatnonzero((np.arange(len(firsts)) - firsts.searchsorted(firsts)) % most == 0)
        return list(map(slice, starts, [*starts[1:], len(firsts)]))


def run_blocks(
    shape: BlockShape, tensors: Tensors, blocks: Blocks, x: Tensor, context: Tensor
) -> Tensor:
    """Takes each place's embedding and each row's fused state. Gives each place's last state."""
    positions = blocks.batch.positions
    both_positions = np.append(positions, positions[blocks.anchor_rows] + blocks.places)
    rotate = Rotation(shape, to_device(both_positions, x.device))
    rotate_own = rotate.at(torch.arange(len(x), device=x.device) + len(context))
    x = x * shape.settings.get("embedding_scale", 1)
    for layer in range(shape.layers):
        own = {name: tensors[f"{layer}.{name}"] for name in shape.block_tensors()}
        normed, after = _convolved(normalise(x, shape, own, "attn_norm"), own, "attn", blocks)
        both = torch.cat([context, normed := normed.to(context.dtype)])
        q, k, v = (
            (inputs @ own[f"{name}.weight"].T).unflatten(1, (-1, shape.head_size))
            for name, inputs in zip("qkv", (normed, both, both), strict=True)
        )
        q = rotate_own(normalise(q.float(), shape, own, "q_norm")).to(v.dtype)
        k = rotate(normalise(k.float(), shape, own, "k_norm")).to(v.dtype)
        heads = _attended(q, k, v, blocks, shape.window_at(layer), shape.causal).flatten(1)
        x = x + after(heads @ own["o.weight"].T * shape.settings.get("attention.value_scale", 1))
        inner, after = _convolved(normalise(x, shape, own, "ffn_norm"), own, "ffn", blocks)
        gate, up = (inner.to(v.dtype) @ own[f"{name}.weight"].T for name in ("gate", "up"))
        x = x + after((functional.silu(gate) * up) @ own["down.weight"].T)
    return x


def _convolved(
    normed: Tensor, own: Tensors, part: str, blocks: Blocks
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """DFlash 2 mixes each place with those before it, on the way into a sublayer and out of it."""
    if (base := own.get(f"{part}_kernel.weight")) is None:
        return normed, lambda x: x
    by_group = (normed @ own[f"{part}_conv.weight"].T).unflatten(1, (len(base), -1, 1))
    kernels = (base.unflatten(1, (by_group.shape[2], -1)) + by_group).flatten(2).chunk(2, 1)
    places = to_device(blocks.places, normed.device)[:, None]

    def convolve(kernel: Tensor, x: Tensor) -> Tensor:
        earlier = [x.roll(back, 0) * (places >= back) for back in range(kernel.shape[1])]
        return (kernel * torch.stack(earlier, 1)).sum(1)

    return convolve(kernels[0], normed), partial(convolve, kernels[1])


def _attended(q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, window: int, causal: bool) -> Tensor:
    """A place sees the context before its anchor, and its own block: if `causal`, up to itself."""
    batch, device = blocks.batch, q.device
    anchors, rows = blocks.anchor_rows, blocks.anchor_rows + blocks.places
    reach = window or len(batch.positions) + len(q)
    seen, masks = [], []
    for group in blocks.groups(_TOGETHER[not is_cpu(device)]):
        own = np.arange(blocks.starts[group.start], blocks.starts[group.stop])
        first, last = blocks.anchors[group][[0, -1]]
        text = np.arange(first - min(batch.positions[first], window or first), last)
        anchor, row = (to_device(x[own, None], device) for x in (anchors, rows))
        key = to_device(text, device)
        in_text = (key < anchor) & (row - key < reach)
        in_block = (anchor == anchor.T) & (row - row.T < reach)
        masks.append(torch.cat([in_text, in_block & (row >= row.T) if causal else in_block], 1))
        seen.append(np.append(text, len(batch.positions) + own))
    # One gather serves all groups. A slice for each would have a gradient as large as the batch.
    index = to_device(np.concatenate(seen), device)
    keys, values = (x.index_select(0, index).split([*map(len, seen)]) for x in (k, v))
    parts = zip(q.split([*map(len, masks)]), keys, values, masks, strict=True)
    return torch.cat([attend(*part) for part in parts])
