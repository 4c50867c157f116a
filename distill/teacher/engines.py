"""Batched decoding on torch and on llama.cpp. All sequences advance together."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from distill.compute.attention import Rotation
from distill.compute.block import Block, embed, head_of, load_block, load_outer, normalise
from distill.compute.device import compute_dtype
from distill.compute.linear import MakeLinear, fastest_linear
from distill.llamacpp import Context, Model
from distill.weights import Weights


class Engine(Protocol):
    name: str

    def start(self, prefix: list[int], count: int, length: int) -> None:
        """Begins `count` sequences of at most `length` tokens; `prefix` is computed once."""

    def step(self, tokens: Sequence[Sequence[int]]) -> Tensor:
        """Feeds each sequence the same number of tokens; returns [sequences, vocabulary] logits."""

    def drop(self, row: int) -> None:
        """Ends a sequence. The last one takes its row."""


class LlamaCppEngine:
    name = "llama.cpp"

    def __init__(self, model: Model, threads: int) -> None:
        self._model, self._threads = model, threads

    def start(self, prefix: list[int], count: int, length: int) -> None:
        self.__dict__.pop("_context", None)  # one KV cache at a time
        self._context = Context(self._model, length, self._threads, count)
        self._context.feed(prefix, 0)
        self._count = count
        for sequence in range(1, count):
            self._context.copy(0, sequence)

    def step(self, tokens: Sequence[Sequence[int]]) -> Tensor:
        return torch.from_numpy(self._context.feed_each(dict(enumerate(tokens))).copy())

    def drop(self, row: int) -> None:
        # llama.cpp splits a batch at every gap in the sequence ids, so none is left.
        self._count -= 1
        if row != self._count:
            self._context.copy(self._count, row)


class TorchEngine:
    def __init__(self, weights: Weights, device: torch.device, make: MakeLinear | None = None) -> None:
        make = make or fastest_linear(device)
        self.name = f"torch {make.__name__.removesuffix('_linear').replace('exact', 'float32')}"
        self._shape, self._device = weights.shape, device
        self._outer = load_outer(weights, device)
        self._head = make(head_of(self._outer), None)
        self._outer.pop("head.weight", None)
        self._blocks = [
            Block(self._shape, load_block(weights, layer, device), make)
            for layer in range(self._shape.layers)
        ]

    def start(self, prefix: list[int], count: int, length: int) -> None:
        shape = self._shape
        dims = (shape.layers, 2, count, shape.kv_heads, length, shape.head_size)
        self.__dict__.pop("_kv", None)
        self._kv = torch.empty(dims, dtype=compute_dtype(self._device), device=self._device)
        self._count, self._length = 1, 0
        if prefix:
            self.step([prefix])
            self._kv[:, :, 1:, :, : len(prefix)] = self._kv[:, :, :1, :, : len(prefix)]
        self._count = count

    @torch.no_grad()
    def step(self, tokens: Sequence[Sequence[int]]) -> Tensor:
        shape, count, start = self._shape, self._count, self._length
        fed = len(tokens[0])
        end = self._length = start + fed
        span = torch.arange(start, end, device=self._device)
        rotate = Rotation(shape, span.repeat(count))
        # The queries of one KV head are stacked as positions, so its keys are read only once.
        visible = torch.arange(end, device=self._device) <= span.repeat(shape.group)[:, None]

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = self._kv[layer, :, :count, :, :end]
            keys[:, :, start:] = rotate(k).unflatten(0, (count, fed)).transpose(1, 2)
            values[:, :, start:] = v.unflatten(0, (count, fed)).transpose(1, 2)
            q = rotate(q).unflatten(0, (count, fed)).transpose(1, 2).to(keys.dtype)
            q = q.reshape(count, shape.kv_heads, -1, shape.head_size)
            out = functional.scaled_dot_product_attention(q, keys, values, visible if fed > 1 else None)
            return out.reshape(count, shape.heads, fed, -1).transpose(1, 2).flatten(0, 1).float()

        ids = torch.tensor(tokens, device=self._device).flatten()
        x = embed(self._outer, ids, span.repeat(count))
        for layer in range(shape.layers):
            x = self._blocks[layer](x, attend)
        return self._head(normalise(x[fed - 1 :: fed], shape, self._outer, "norm"))

    def drop(self, row: int) -> None:
        self._count -= 1
        used = self._kv[..., : self._length, :]
        used[:, :, row] = used[:, :, self._count]
