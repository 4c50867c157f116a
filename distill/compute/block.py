"""One block serves every family. Its rows are tokens, whatever sequence they belong to."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from distill.compute.experts import Routing, route
from distill.compute.linear import Linear, MakeLinear, exact_linear
from distill.families.shape import Shape

Stream = TypeVar("Stream")
Tensors = dict[str, Tensor]
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # q, k, v [tokens, heads, head size] -> like q


class Source(Protocol):
    """A model's tensors come from this, whether or not it has been written yet."""

    @property
    def shape(self) -> Shape: ...

    def read(self, name: str, rows: np.ndarray | None = None) -> np.ndarray: ...


class LazyTensors(Mapping[str, Tensor]):
    """Reads a tensor each time that it is asked for, so that only those in use take memory."""

    def __init__(
        self, weights: Source, names: Collection[str], device: torch.device, prefix: str = ""
    ) -> None:
        self._weights = weights
        self._names = names
        self._device = device
        self._prefix = prefix

    def rows(self, name: str, rows: Tensor | None) -> Tensor:
        read = self._weights.read(self._prefix + name, None if rows is None else rows.cpu().numpy())
        return torch.from_numpy(read).to(self._device)

    def __getitem__(self, name: str) -> Tensor:
        return self.rows(name, None)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def load_block(weights: Source, layer: int, device: torch.device) -> LazyTensors:
    return LazyTensors(weights, weights.shape.block_tensors(), device, f"{layer}.")


def load_embedding(weights: Source, device: torch.device) -> Tensors:
    names = {"embed.weight", "positions.weight"} & weights.shape.outer_tensors().keys()
    return dict(LazyTensors(weights, names, device))


def load_head(weights: Source, device: torch.device) -> Tensors:
    """Loads the output matrix, with the norm before it."""
    outer = LazyTensors(weights, weights.shape.outer_tensors(), device)
    head = outer["embed.weight" if weights.shape.tied else "head.weight"]
    return {name: outer[name] for name in outer if "norm" in name} | {"head.weight": head}


def load_outer(weights: Source, device: torch.device) -> Tensors:
    return dict(LazyTensors(weights, weights.shape.outer_tensors(), device))


def head_of(outer: Tensors) -> Tensor:
    return outer.get("head.weight", outer["embed.weight"])


def embed(outer: Tensors, tokens: Tensor, positions: Tensor) -> Tensor:
    x = outer["embed.weight"][tokens]
    return x + outer["positions.weight"][positions] if "positions.weight" in outer else x


def standardise(x: Tensor, shape: Shape) -> Tensor:
    """Applies a norm without its gain and bias."""
    if shape.layer_norm:
        return functional.layer_norm(x, x.shape[-1:], eps=shape.norm_eps)
    return x * (x.square().mean(-1, keepdim=True) + shape.norm_eps).rsqrt()


def normalise(x: Tensor, shape: Shape, tensors: Mapping[str, Tensor], name: str) -> Tensor:
    x = standardise(x, shape) * tensors[f"{name}.weight"]
    return x + tensors[f"{name}.bias"] if f"{name}.bias" in tensors else x


class Activations(NamedTuple):
    heads: Tensor
    attended: Tensor
    neurons: Tensor  # With experts, it has a row for each of the `routing`.
    output: Tensor
    routing: Routing | None


class Block:
    """`make` decides the precision of the matrix products."""

    def __init__(
        self, shape: Shape, tensors: Mapping[str, Tensor], make: MakeLinear = exact_linear
    ) -> None:
        def fused(*names: str) -> Linear:
            bias = stacked(names, "bias") if f"{names[0]}.bias" in tensors else None
            return make(stacked(names, "weight"), bias)

        def stacked(names: tuple[str, ...], kind: str) -> Tensor:
            parts = [tensors[f"{name}.{kind}"] for name in names]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        self.shape = shape
        self.norms = {name: tensors[name] for name in tensors if "norm" in name}
        self.qkv = fused("q", "k", "v")
        self.o = fused("o")
        if shape.experts:
            self.router = exact_linear(tensors["router.weight"], None)
            self.ups = [fused(f"gate_{e}", f"up_{e}") for e in range(shape.experts)]
            self.downs = [fused(f"down_{e}") for e in range(shape.experts)]
        else:
            self.down = fused("down")
            self.up = fused("gate", "up") if shape.gated else fused("up")

    def __call__(self, x: Tensor, attend: Attend) -> Activations:
        shape = self.shape
        qkv = self.qkv(normalise(x, shape, self.norms, "attn_norm"))
        heads = head_outputs(qkv, shape, self.norms, attend)
        attended = x + self._written(self.o(heads), "o_norm")
        normed = normalise(ffn_input(shape, x, attended), shape, self.norms, shape.ffn_norm)
        if shape.experts:
            routing = route(self.router(normed), shape.used_experts)
            neurons = expert_neurons(normed, routing, self.ups, shape)
            output = routing.combine(self.downs, neurons)
        else:
            routing = None
            neurons = activate(self.up(normed), shape)
            output = self._written(self.down(neurons), "down_norm")
        return Activations(heads, attended, neurons, attended + output, routing)

    def _written(self, output: Tensor, norm: str) -> Tensor:
        return normalise(output, self.shape, self.norms, norm) if self.shape.post_norms else output


def ffn_input(shape: Shape, entering: Stream, attended: Stream) -> Stream:
    """Picks what the FFN reads: the block's input, or the stream after attention."""
    return entering if shape.parallel else attended


def head_outputs(qkv: Tensor, shape: Shape, norms: Tensors, attend: Attend) -> Tensor:
    counts = [shape.heads, shape.kv_heads, shape.kv_heads]
    q, k, v = qkv.unflatten(1, (-1, shape.head_size)).split(counts, 1)
    if shape.qk_norm:
        q = normalise(q, shape, norms, "q_norm")
        k = normalise(k, shape, norms, "k_norm")
    return attend(q, k, v).flatten(1)


def activate(up: Tensor, shape: Shape) -> Tensor:
    if not shape.gated:
        return functional.gelu(up, approximate="tanh")
    gate, value = up.chunk(2, -1)
    if shape.gelu_gate:
        return functional.gelu(gate, approximate="tanh") * value
    return functional.silu(gate) * value


def expert_neurons(normed: Tensor, routing: Routing, ups: Sequence[Linear], shape: Shape) -> Tensor:
    """Each row already has its expert's weight."""
    return activate(routing.apply(ups, normed[routing.tokens]), shape) * routing.weights[:, None]
