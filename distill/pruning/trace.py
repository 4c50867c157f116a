"""Keeps the teacher's residual stream on disk, so that memory holds only one block."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from distill.compute.attention import PackedAttention
from distill.compute.block import Block, embed, ffn_input, load_block, load_embedding
from distill.compute.disk_tensors import DiskTensors
from distill.compute.fitting import Batch, ridge
from distill.compute.linear import fastest_linear
from distill.families.shape import Shape
from distill.formats.samples import Sample
from distill.models.weights import Weights
from distill.util.tokens import shared_prefix

_CHUNK = 1024  # tokens at a time: small enough for the CPU's caches

Solve = Callable[[Iterable[Batch], Sequence[Batch], Tensor], Tensor]


@dataclass(frozen=True)
class Chunk:
    """Holds whole samples, laid end to end."""

    number: int
    samples: list[Sample]
    tokens: Tensor
    weights: Tensor  # how much each token counts
    attend: PackedAttention

    def steering(self, x: Tensor, goal: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the step from a student's stream to the teacher's, and each token's weight."""
        return goal @ basis - x, self.weights / goal.square().sum(1).clamp_min(1e-12)


def chunks_of(
    samples: list[Sample], shape: Shape, device: torch.device, first: int = 0
) -> Iterator[Chunk]:
    # The template's opening is the same in every sample, and would count too much.
    shared = shared_prefix([s["token"].tolist() for s in samples]) if len(samples) > 1 else 0
    groups: list[list[Sample]] = []
    for sample in samples:
        if not groups or sum(map(len, groups[-1])) >= _CHUNK:
            groups.append([])
        groups[-1].append(sample)
    for number, group in enumerate(groups, first):
        tokens = torch.from_numpy(np.concatenate([s["token"] for s in group])).long().to(device)
        attend = PackedAttention(shape, list(map(len, group)), device)
        weights = torch.where((attend.positions > 0) & (attend.positions < shared), 0.1, 1.0)
        yield Chunk(number, group, tokens, weights, attend)


def fastest_block(teacher: Weights, device: torch.device, layer: int) -> Block:
    return Block(teacher.shape, load_block(teacher, layer, device), fastest_linear(device))


class Trace:
    """`block` gives the teacher's blocks, if the caller has them at hand."""

    def __init__(
        self,
        teacher: Weights,
        samples: list[Sample],
        held_out: list[Sample],
        device: torch.device,
        folder: Path,
        block: Callable[[int], Block] | None = None,
    ) -> None:
        self.teacher = teacher
        self.device = device
        self._states = DiskTensors(folder)
        self.block = block or partial(fastest_block, teacher, device)
        self.fitting = list(chunks_of(samples, teacher.shape, device))
        self.held_out = list(chunks_of(held_out, teacher.shape, device, len(self.fitting)))
        self.chunks = self.fitting + self.held_out
        self.solve: Solve = ridge

    @torch.no_grad()
    def record(self, done: Callable[[float], None], layers: int | None = None) -> None:
        layers = layers or self.teacher.shape.layers
        self._record_embedding()
        for layer in range(layers):
            self._record_block(layer)
            done((layer + 1) / layers)

    def fit(self, batch_of: Callable[[Chunk], Batch], prior: Tensor) -> Tensor:
        return self.solve(map(batch_of, self.fitting), list(map(batch_of, self.held_out)), prior)

    def entering(self, layer: int, chunk: Chunk) -> Tensor:
        """Gives the [tokens, width] before a layer. One past the last is the final state."""
        return self._load(f"{layer}", chunk)

    def attended(self, layer: int, chunk: Chunk) -> Tensor:
        return self._load(f"{layer}-attended", chunk)

    def ffn_input(self, layer: int, chunk: Chunk) -> Tensor:
        return ffn_input(self.teacher.shape, self.entering, self.attended)(layer, chunk)

    def _record_embedding(self) -> None:
        tables = load_embedding(self.teacher, self.device)
        for chunk in self.chunks:
            self._save("0", chunk, embed(tables, chunk.tokens, chunk.attend.positions))

    def _record_block(self, layer: int) -> None:
        block = self.block(layer)
        for chunk in self.chunks:
            activations = block(self.entering(layer, chunk), chunk.attend.at(layer))
            self._save(f"{layer}-attended", chunk, activations.attended)
            self._save(f"{layer + 1}", chunk, activations.output)
            del activations  # A wide teacher's neurons take much memory.

    def _save(self, name: str, chunk: Chunk, x: Tensor) -> None:
        self._states[f"{name}/{chunk.number}"] = x.bfloat16()

    def _load(self, name: str, chunk: Chunk) -> Tensor:
        return self._states[f"{name}/{chunk.number}"].to(self.device).float()
