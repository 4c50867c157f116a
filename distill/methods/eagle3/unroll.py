"""Runs an EAGLE-3 head's block for several guesses in a row, as it will run when it drafts."""

import torch
from torch import Tensor
from torch.nn import functional

from distill.compute.attention import Rotation
from distill.compute.block import Tensors, normalise, standardise
from distill.families.shape import Shape


class Unroll:
    """Each slot starts a chain of guesses after one position of the teacher's text.

    A chain's later steps see the text up to its slot, and the chain's own earlier steps. The
    gains of the two input norms must already be folded into `q`, `k` and `v`.
    """

    def __init__(self, shape: Shape, block: Tensors) -> None:
        self._shape = shape
        self._block = block
        self._qkv = torch.cat([block[f"{name}.weight"] for name in "qkv"])
        self._steps: list[tuple[Tensor, Tensor, Tensor]] = []  # slots, keys and values

    def step(self, embedded: Tensor, states: Tensor, slots: Tensor) -> Tensor:
        """Takes and gives [sequences, slots, width]. The first step has every slot."""
        shape = self._shape
        block = self._block
        both = torch.cat([standardise(x.float(), shape) for x in (embedded, states)], -1)
        x = both[..., shape.hidden :] * block["state_norm.weight"]
        q, k, v = (both @ self._qkv.T).unflatten(-1, (3, shape.heads, -1)).unbind(2)
        rotate = Rotation(shape, slots + len(self._steps))
        q, k, v = (part.to(v.dtype).transpose(1, 2) for part in (rotate(q), rotate(k), v))
        x = x + self._attend(q, k, v, slots).transpose(1, 2).flatten(2) @ block["o.weight"].T
        inner = normalise(x, shape, block, "ffn_norm").to(v.dtype)
        gate, up = (inner @ block[f"{name}.weight"].T for name in ("gate", "up"))
        return x + (functional.silu(gate) * up) @ block["down.weight"].T

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> Tensor:
        self._steps.append((slots, k, v))
        if len(self._steps) == 1:
            return functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        (text, *chain), keys, values = zip(*self._steps, strict=True)
        visible = torch.cat([text <= slots[:, None], *(own == slots[:, None] for own in chain)], 1)
        return functional.scaled_dot_product_attention(
            q, torch.cat(keys, 2), torch.cat(values, 2), visible
        )
