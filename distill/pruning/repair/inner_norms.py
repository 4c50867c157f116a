"""Makes the norms inside a block work beside the copying circuit.

A QK norm, or a norm on what a block writes, has the model's one epsilon, which the circuit makes
large. What such a norm reads is made far louder than that, so that it normalises as before. Where
the circuit passes through one, its input is made far quieter, so that it only multiplies.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from distill.compute.block import Tensors
from distill.families.shape import Shape

_MARGIN = 16  # At this ratio, a norm is within 0.2% of either limit.


def normed_matrices(shape: Shape) -> list[str]:
    return ["q", "k"] * shape.qk_norm + ["o", "down"] * shape.post_norms


def typical_size(outputs: Iterable[Tensor], group: int) -> Tensor:
    """Gives what a norm over each `group` of a matrix's outputs divides by, for each output."""
    energies = torch.cat([x.unflatten(1, (-1, group)).square().mean(2) for x in outputs])
    return energies.median(0).values.clamp_min(1e-20).sqrt().repeat_interleave(group).cpu()


def make_loud(block: Tensors, name: str, size: Tensor, eps: float) -> None:
    _scale(block, name, _MARGIN * eps**0.5 / size)


def fold_norm(block: Tensors, name: str, size: Tensor) -> None:
    """The matrix alone then gives about what it gave through its norm."""
    gain = block[f"{name}_norm.weight"]
    _scale(block, name, gain.repeat(len(size) // len(gain)) / size)


def make_quiet(block: Tensors, name: str, loudest: float, eps: float) -> None:
    """Follows `fold_norm`. The norm then passes on the matrix's outputs, and the circuit's."""
    old = block[f"{name}_norm.weight"]
    gain = _MARGIN * max(float(old.square().mean().sqrt()), loudest)
    block[f"{name}_norm.weight"] = torch.full_like(old, gain)
    _scale(block, name, torch.full((len(block[f"{name}.weight"]),), eps**0.5 / gain))


def _scale(block: Tensors, name: str, rows: Tensor) -> None:
    block[f"{name}.weight"] = block[f"{name}.weight"] * rows[:, None]
    if f"{name}.bias" in block:
        block[f"{name}.bias"] = block[f"{name}.bias"] * rows
