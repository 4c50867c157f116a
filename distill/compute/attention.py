"""Applies rotary positions, and causal attention over sequences that are laid end to end."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from distill.families.rope import YARN_RAMP, llama3_divisors, yarn_gain
from distill.families.shape import Shape


class Rotation:
    """Applies RoPE at given positions. A model with learned positions is left alone."""

    def __init__(self, shape: Shape, positions: Tensor) -> None:
        self.active = bool(shape.rope)
        if self.active:
            turns, gain = frequencies(shape)
            angles = (positions[:, None] * turns.to(positions.device))[:, None]
            self.cos = gain * torch.cat([angles.cos(), angles.cos()], -1)
            self.sin = gain * torch.cat([-angles.sin(), angles.sin()], -1)

    def __call__(self, x: Tensor) -> Tensor:
        return x * self.cos + x.roll(x.shape[-1] // 2, -1) * self.sin if self.active else x


class PackedAttention:
    def __init__(self, shape: Shape, lengths: list[int], device: torch.device) -> None:
        self.lengths = lengths
        self.positions = torch.cat([torch.arange(length) for length in lengths]).to(device)
        self._rotate = Rotation(shape, self.positions)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        by_sequence = (
            x.transpose(0, 1)[None].split(self.lengths, 2)
            for x in (self._rotate(q), self._rotate(k), v)
        )
        outputs = [
            functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            for q, k, v in zip(*by_sequence, strict=True)
        ]
        return torch.cat([output[0].transpose(0, 1) for output in outputs])


def frequencies(shape: Shape) -> tuple[Tensor, float]:
    rope = shape.rope
    size = shape.head_size
    plain = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
    if rope["rope_type"] == "llama3":
        return plain / torch.from_numpy(llama3_divisors(rope, size)), 1.0
    if rope["rope_type"] != "yarn":
        return plain / rope.get("factor", 1.0), 1.0

    def pair_turning(turns: int) -> float:
        context = rope.get("original_max_position_embeddings", shape.context)
        return size / 2 * math.log(context / (2 * math.pi * turns), rope["rope_theta"])

    ramp = YARN_RAMP | rope
    low = pair_turning(ramp["beta_fast"])
    high = pair_turning(ramp["beta_slow"])
    low = max(math.floor(low) if ramp["truncate"] else low, 0)
    high = min(math.ceil(high) if ramp["truncate"] else high, size - 1)
    scaled = ((torch.arange(size // 2) - low) / max(high - low, 1e-3)).clamp(0, 1)
    gain = rope.get("attention_factor", yarn_gain(rope["factor"]))
    return plain * (1 - scaled + scaled / rope["factor"]), gain
