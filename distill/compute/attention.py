"""Applies rotary positions, and causal attention over sequences that are laid end to end."""

import math
from collections.abc import Callable
from copy import copy
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from distill.compute.device import to_device
from distill.families.rope import YARN_RAMP, llama3_divisors, rotary_size, yarn_gain
from distill.families.shape import Shape


class Rotation:
    """Applies a layer's RoPE at given positions, if it has any."""

    def __init__(self, shape: Shape, positions: Tensor, layer: int = 0) -> None:
        self.active = bool(shape.rope_at(layer))
        if self.active:
            turns, gain = frequencies(shape, layer)
            angles = (positions[:, None] * to_device(turns.numpy(), positions.device))[:, None]
            self.cos = gain * torch.cat([angles.cos(), angles.cos()], -1)
            self.sin = gain * torch.cat([-angles.sin(), angles.sin()], -1)

    def at(self, rows: Tensor) -> "Rotation":
        """Gives the rotation at some of its positions."""
        some = copy(self)
        if self.active:
            some.cos, some.sin = self.cos[rows], self.sin[rows]
        return some

    def __call__(self, x: Tensor) -> Tensor:
        if not self.active:
            return x
        if (size := self.cos.shape[-1]) < x.shape[-1]:
            return torch.cat([self(x[..., :size]), x[..., size:]], -1)
        return x * self.cos + x.roll(size // 2, -1) * self.sin


def rotations(shape: Shape, positions: Tensor) -> Callable[[int], Rotation]:
    """Gives the rotation of any layer. Layers of one kind share theirs."""
    kinds = {shape.is_global(layer): layer for layer in range(len(shape.global_pattern))}
    made = {kind: Rotation(shape, positions, layer) for kind, layer in kinds.items()}
    return lambda layer: made[shape.is_global(layer)]


def window_mask(length: int, window: int, device: torch.device) -> Tensor | None:
    """Says which keys each query may see. Gives None if the `window` is 0, or hides none."""
    if not 0 < window < length:
        return None
    keys = torch.arange(length, device=device)
    behind = keys[:, None] - keys
    return (behind >= 0) & (behind < window)


class PackedAttention:
    def __init__(self, shape: Shape, lengths: list[int], device: torch.device) -> None:
        self.lengths = lengths
        self.positions = to_device(np.concatenate([*map(np.arange, lengths)]), device)
        self._shape = shape
        self._rotation = rotations(shape, self.positions)

    def at(self, layer: int) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        return partial(self._attend, self._rotation(layer), self._shape.window_at(layer))

    def _attend(self, rotate: Rotation, window: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        parts = (x.transpose(0, 1)[None].split(self.lengths, 2) for x in (rotate(q), rotate(k), v))
        outputs = []
        for length, q, k, v in zip(self.lengths, *parts, strict=True):
            mask = window_mask(length, window, q.device)
            output = functional.scaled_dot_product_attention(
                q, k, v, mask, is_causal=mask is None, enable_gqa=True
            )
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)


def frequencies(shape: Shape, layer: int = 0) -> tuple[Tensor, float]:
    rope = shape.rope_at(layer)
    size = rotary_size(rope, shape.head_size)
    plain = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
    if rope["rope_type"] == "llama3":
        return plain / torch.from_numpy(llama3_divisors(rope, size)), 1.0
    if rope["rope_type"] != "yarn":
        return plain / rope.get("factor", 1.0), 1.0

    def pair_turning(turns: int) -> float:
        context = rope.get("original_max_position_embeddings", shape.context)
        return size / 2 * math.log(context / (2 * math.pi * turns), rope["rope_theta"])

    low = max(math.floor(pair_turning(YARN_RAMP["beta_fast"])), 0)
    high = min(math.ceil(pair_turning(YARN_RAMP["beta_slow"])), size - 1)
    scaled = ((torch.arange(size // 2) - low) / max(high - low, 1e-3)).clamp(0, 1)
    gain = rope.get("attention_factor", yarn_gain(rope["factor"]))
    return plain * (1 - scaled + scaled / rope["factor"]), gain
