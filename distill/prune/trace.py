"""The teacher's residual stream on some text, kept on disk so that memory holds one block."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from distill.cache import Sample
from distill.compute.attention import PackedAttention
from distill.compute.block import Block, embed, load_block, load_outer
from distill.compute.linear import fastest_linear
from distill.vocab import shared_prefix
from distill.weights import Weights

_CHUNK = 1024  # tokens at a time: small enough for the CPU's caches


class Text:
    """Samples laid end to end."""

    def __init__(self, samples: list[Sample], teacher: Weights, device: torch.device) -> None:
        self.samples, self.device = samples, device
        self.tokens = (
            torch.from_numpy(np.concatenate([s["token"] for s in samples])).long().to(device)
        )
        self.positions = torch.cat([torch.arange(len(s)) for s in samples]).to(device)
        # The template's opening is the same in every sample, and would count too much.
        shared = shared_prefix([s["token"].tolist() for s in samples]) if len(samples) > 1 else 0
        self.weights = torch.where((self.positions > 0) & (self.positions < shared), 0.1, 1.0)
        self.chunks: list[tuple[slice, PackedAttention]] = []
        start, lengths = 0, []
        for sample in samples:
            lengths.append(len(sample))
            if sum(lengths) >= _CHUNK or sample is samples[-1]:
                rows = slice(start, start + sum(lengths))
                self.chunks.append((rows, PackedAttention(teacher.shape, lengths, device)))
                start, lengths = rows.stop, []

    def map(self, step: Callable[[Tensor, PackedAttention], Tensor], x: Tensor) -> Tensor:
        return torch.cat([step(x[rows], attend) for rows, attend in self.chunks])


class Trace:
    def __init__(self, teacher: Weights, text: Text, folder: Path) -> None:
        self.teacher, self.text, self._folder = teacher, text, folder

    @torch.no_grad()
    def record(self, done: Callable[[float], None]) -> None:
        teacher, text, shape = self.teacher, self.text, self.teacher.shape
        x = embed(load_outer(teacher, text.device), text.tokens, text.positions)
        for layer in range(shape.layers):
            block = Block(
                shape, load_block(teacher, layer, text.device), fastest_linear(text.device)
            )
            self._save(f"{layer}", x)
            attended = x + text.map(block.attention, x)
            self._save(f"{layer}-attended", attended)
            ffn_input = x if shape.parallel else attended
            x = attended + torch.cat(
                [block.down(block.neurons(part)) for part in ffn_input.split(_CHUNK)]
            )
            done((layer + 1) / shape.layers)
        self._save(f"{shape.layers}", x)

    def entering(self, layer: int) -> Tensor:
        """[tokens, width] before a layer; one past the last is the final state."""
        return self._load(f"{layer}")

    def attended(self, layer: int) -> Tensor:
        return self._load(f"{layer}-attended")

    def ffn_input(self, layer: int) -> Tensor:
        return self.entering(layer) if self.teacher.shape.parallel else self.attended(layer)

    def _save(self, name: str, x: Tensor) -> None:
        torch.save(x.bfloat16().cpu(), self._folder / f"{name}.pt")

    def _load(self, name: str) -> Tensor:
        stored: Tensor = torch.load(self._folder / f"{name}.pt", weights_only=True)
        return stored.to(self.text.device).float()
