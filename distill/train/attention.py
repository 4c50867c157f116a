"""Attends within samples that are laid end to end, so that nothing is padded."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from distill.compute.attention import window_mask
from distill.compute.device import is_cpu

_BLOCK = 128  # queries
_MOST_IN_BLOCKS = 2048  # Their weights are kept for the gradient.


def attend_within(
    q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], window: int = 0
) -> Tensor:
    """Takes and gives [rows, heads, head size]. A `window` of 0 is none."""
    outputs = []
    for queries, keys, values in zip(*(x.split(list(lengths)) for x in (q, k, v)), strict=True):
        mask = window_mask(len(queries), window, q.device)
        outputs.append(attend(queries, keys, values, mask))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Tensor:
    """Without a mask of what is `visible`, it is causal."""
    if is_cpu(q.device) and q.dtype == torch.bfloat16 and len(q) <= _MOST_IN_BLOCKS:
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        return _in_blocks(q, k, v, visible).transpose(0, 1)
    q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))
    output = functional.scaled_dot_product_attention(
        q,
        k,
        v,
        visible,
        is_causal=visible is None,
        enable_gqa=q.shape[1] != k.shape[1],
    )
    return output.transpose(1, 2).squeeze(0)


def _in_blocks(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Tensor:
    """Takes [heads, rows, head size]. A CPU's fused kernel gains nothing from bfloat16."""
    heads, _, size = q.shape
    k, v = k.contiguous(), v.contiguous()
    outputs, done = [], 0
    for block in (q * size**-0.5).split(_BLOCK, 1):
        start, done = done, done + block.shape[1]
        end = done if visible is None else k.shape[1]
        mask = q.new_full((done - start, end), -torch.inf)
        if visible is None:
            mask.triu_(start + 1)
        else:
            mask.masked_fill_(visible[start:done], 0)
        scores = (block.reshape(len(k), -1, size) @ k[:, :end].mT).view(heads, -1, end)
        weights = (scores + mask).softmax(-1).view(len(k), -1, end)
        outputs.append((weights @ v[:, :end]).view(heads, len(mask), -1))
    return torch.cat(outputs, 1)


def attention_flops(positions: np.ndarray, width: int) -> float:
    """Counts one pass forward, for queries at these positions."""
    return 4.0 * width * int((positions + 1).sum())
