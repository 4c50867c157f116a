"""One transformer block, for every family. Tokens are rows, whatever sequence they belong to."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from distill.compute.linear import Linear, MakeLinear, exact_linear
from distill.shape import Shape
from distill.weights import Weights

Tensors = dict[str, Tensor]
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # q, k, v [tokens, heads, head size] -> like q


def load_block(weights: Weights, layer: int, device: torch.device) -> Tensors:
    names = weights.shape.block_tensors()
    return {name: torch.from_numpy(weights.read(f"{layer}.{name}")).to(device) for name in names}


def load_outer(weights: Weights, device: torch.device) -> Tensors:
    names = weights.shape.outer_tensors()
    return {name: torch.from_numpy(weights.read(name)).to(device) for name in names}


def head_of(outer: Tensors) -> Tensor:
    return outer.get("head.weight", outer["embed.weight"])


def embed(outer: Tensors, tokens: Tensor, positions: Tensor) -> Tensor:
    x = outer["embed.weight"][tokens]
    return x + outer["positions.weight"][positions] if "positions.weight" in outer else x


def standardise(x: Tensor, shape: Shape) -> Tensor:
    """A norm without its gain and bias."""
    if shape.layer_norm:
        return functional.layer_norm(x, x.shape[-1:], eps=shape.norm_eps)
    return x * (x.square().mean(-1, keepdim=True) + shape.norm_eps).rsqrt()


def normalise(x: Tensor, shape: Shape, tensors: Tensors, name: str) -> Tensor:
    x = standardise(x, shape) * tensors[f"{name}.weight"]
    return x + tensors[f"{name}.bias"] if f"{name}.bias" in tensors else x


class Block:
    """`make` decides the precision of the matrix products."""

    def __init__(self, shape: Shape, tensors: Tensors, make: MakeLinear = exact_linear) -> None:
        def fused(*names: str) -> Linear:
            weights, biases = ([tensors.get(f"{n}.{k}") for n in names] for k in ("weight", "bias"))
            return make(_stacked(weights), None if biases[0] is None else _stacked(biases))

        self.shape = shape
        self.norms = {name: tensor for name, tensor in tensors.items() if "norm" in name}
        self.qkv, self.o, self.down = fused("q", "k", "v"), fused("o"), fused("down")
        self.up = fused("gate", "up") if shape.gated else fused("up")

    def __call__(self, x: Tensor, attend: Attend) -> Tensor:
        attended = x + self.attention(x, attend)
        return attended + self.down(self.neurons(x if self.shape.parallel else attended))

    def attention(self, x: Tensor, attend: Attend) -> Tensor:
        return self.o(self.heads(x, attend))

    def heads(self, x: Tensor, attend: Attend) -> Tensor:
        qkv = self.qkv(normalise(x, self.shape, self.norms, "attn_norm"))
        return head_outputs(qkv, self.shape, self.norms, attend)

    def neurons(self, x: Tensor) -> Tensor:
        name = "attn_norm" if self.shape.shared_norm else "ffn_norm"
        return activate(self.up(normalise(x, self.shape, self.norms, name)), self.shape)


def head_outputs(qkv: Tensor, shape: Shape, norms: Tensors, attend: Attend) -> Tensor:
    counts = [shape.heads, shape.kv_heads, shape.kv_heads]
    q, k, v = qkv.unflatten(1, (-1, shape.head_size)).split(counts, 1)
    if shape.qk_norm:
        q, k = normalise(q, shape, norms, "q_norm"), normalise(k, shape, norms, "k_norm")
    return attend(q, k, v).flatten(1)


def activate(up: Tensor, shape: Shape) -> Tensor:
    if not shape.gated:
        return functional.gelu(up, approximate="tanh")
    gate, value = up.chunk(2, -1)
    return functional.silu(gate) * value


def _stacked(parts: list[Tensor | None]) -> Tensor:
    present = [part for part in parts if part is not None]
    return torch.cat(present) if len(present) > 1 else present[0]
