"""Decodes in batches, on torch or on llama.cpp. All sequences advance together."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from distill.compute.attention import rotations
from distill.compute.block import Block, embed, head_of, load_block, load_outer, normalise
from distill.compute.device import is_cpu
from distill.compute.linear import PRECISIONS, MakeLinear, fastest_linear
from distill.generate.kv import DenseKV, RowSumKV
from distill.llamacpp import Model, Slot, feed_each, open_apart
from distill.models.weights import Weights


class Engine(Protocol):
    name: str
    # [sequences, tokens, layers x width]: what entered the chosen layers in the last step.
    # One past the last layer is what the head read.
    states: Tensor

    def start(self, prefix: list[int], count: int, length: int) -> None:
        """Begins `count` sequences of at most `length` tokens; `prefix` is computed once."""

    def step(self, tokens: Sequence[Sequence[int]]) -> Tensor:
        """Feeds each sequence the same number of tokens; returns [sequences, vocabulary] logits."""

    def drop(self, row: int) -> None:
        """Ends a sequence. The last one takes its row."""


class LlamaCppEngine:
    name = "llama.cpp"
    states: Tensor

    def __init__(self, model: Model, threads: int, layers: Sequence[int] = ()) -> None:
        self._model = model
        self._threads = threads
        self._layers = layers
        self._slots: list[Slot] = []

    def start(self, prefix: list[int], count: int, length: int) -> None:
        self._slots = []  # one KV cache at a time
        first, *others = open_apart(self._model, length, self._threads, count)
        first.context.taps.watch(self._layers)
        self._slots = [first]
        if prefix:
            self.step([prefix])
        for slot in others:
            slot.copy(first, len(prefix))
        self._slots += others

    def step(self, tokens: Sequence[Sequence[int]]) -> Tensor:
        taps = self._slots[0].context.taps
        fed = len(tokens[0])
        if taps.needs_logits and fed > 1:  # only the last token's state is of use
            feed_each({slot: own[:-1] for slot, own in zip(self._slots, tokens, strict=True)}, 0)
            tokens = [own[-1:] for own in tokens]
        logits = torch.from_numpy(feed_each(dict(zip(self._slots, tokens, strict=True))))
        if self._layers:
            rows = slice(0, sum(map(len, tokens)))
            batch = np.hstack([taps.rows(layer, rows) for layer in self._layers])
            states = torch.from_numpy(batch).unflatten(0, (len(tokens), -1))
            self.states = functional.pad(states, (0, 0, fed - states.shape[1], 0))
        return logits

    def drop(self, row: int) -> None:
        # llama.cpp splits a batch at every gap in the sequence ids, so none is left.
        last = self._slots.pop()
        if row != len(self._slots):
            self._slots[row].copy(last, len(last.tokens))


class TorchEngine:
    states: Tensor

    def __init__(
        self,
        weights: Weights,
        device: torch.device,
        make: MakeLinear | None = None,
        layers: Sequence[int] = (),
    ) -> None:
        make = make or fastest_linear(device)
        self._layers = layers
        self.name = f"torch {PRECISIONS[make]}"
        self._shape = weights.shape
        self._device = device
        self._outer = load_outer(weights, device)
        self._head = make(head_of(self._outer), None)
        self._outer.pop("head.weight", None)
        self._blocks = [
            Block(self._shape, load_block(weights, layer, device), make)
            for layer in range(self._shape.layers)
        ]

    def start(self, prefix: list[int], count: int, length: int) -> None:
        self.__dict__.pop("_kv", None)  # one KV cache at a time
        kind = RowSumKV if is_cpu(self._device) else DenseKV
        self._kv = kind(self._shape, count, length, self._device)
        self._count = 1
        self._length = 0
        if prefix:
            self.step([prefix])
            self._kv.copy(0, slice(1, count))
        self._count = count

    @torch.no_grad()
    def step(self, tokens: Sequence[Sequence[int]]) -> Tensor:
        count = self._count
        fed = len(tokens[0])
        start = self._length
        self._length += fed
        self._kv.advance(count, start, self._length)
        positions = torch.arange(start, self._length, device=self._device).repeat(count)
        rotation = rotations(self._shape, positions)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            rotate = rotation(layer)
            q, k, v = (
                x.unflatten(0, (count, fed)).transpose(1, 2) for x in (rotate(q), rotate(k), v)
            )
            return self._kv.attend(layer, q, k, v).transpose(1, 2).flatten(0, 1)

        x = embed(self._outer, torch.tensor(tokens, device=self._device).flatten(), positions)
        entering = []
        for layer, block in enumerate(self._blocks):
            entering += [x] * self._layers.count(layer)
            x = block(x, partial(attend, layer)).output
        if len(self._blocks) in self._layers:
            entering.append(normalise(x, self._shape, self._outer, "norm"))
        if entering:
            self.states = torch.cat(entering, 1).unflatten(0, (count, fed))
        return self._head(normalise(x[fed - 1 :: fed], self._shape, self._outer, "norm"))

    def drop(self, row: int) -> None:
        self._count -= 1
        self._kv.copy(self._count, slice(row, row + 1))
