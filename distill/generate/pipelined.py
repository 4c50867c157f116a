"""Under torchrun, each worker holds some of the teacher's layers, and text flows through them all.

A worker starts on the next batch as soon as it has handed one on, so every GPU is at work.
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from distill.compute import distributed
from distill.compute.attention import PackedAttention
from distill.compute.block import Block, embed, load_block, load_embedding, load_head, normalise
from distill.compute.device import open_device, release_memory, to_device
from distill.compute.linear import fastest_linear
from distill.formats.samples import Sample, with_features
from distill.generate.reading import ranked
from distill.llamacpp import Placement
from distill.models.weights import Weights, open_teacher

_BATCH = 2048  # tokens
_RANKED = 512  # rows at a time
_SAMPLES_A_WORKER = 48  # The pipeline empties after so many, which idles it about a tenth.

_own: list["_Part"] = []  # this worker's part of a `Pipeline`


class Pipeline:
    """The leader makes this."""

    def __init__(self, teacher: Path, placement: Placement) -> None:
        distributed.run_on_all(_open, teacher, placement)
        self.name = f"torch, in a pipeline of {distributed.world_size()} workers"
        self.at_once = _SAMPLES_A_WORKER * distributed.world_size()

    def score(self, samples: list[Sample]) -> list[Sample]:
        """Rows that take a loss get the teacher's distribution."""
        if not samples:
            return []
        rows = np.concatenate([with_features(sample, None) for sample in samples])
        lengths, taught = [*map(len, samples)], rows["role"] > 0
        top, logprob = distributed.run_on_all(_score, rows["token"], lengths, taught)
        rows["top"][taught], rows["logprob"][taught] = top, logprob
        return np.split(rows, np.cumsum(lengths)[:-1])

    def close(self) -> None:
        distributed.run_on_all(_close)


class _Part:
    def __init__(self, teacher: Weights, device: torch.device) -> None:
        self._shape = shape = teacher.shape
        self._device = device
        rank, workers = distributed.rank(), distributed.world_size()
        make = fastest_linear(device)
        layers = range(shape.layers * rank // workers, shape.layers * (rank + 1) // workers)
        self._blocks = {n: Block(shape, load_block(teacher, n, device), make) for n in layers}
        self._tables = {} if rank else load_embedding(teacher, device)
        self._norm = load_head(teacher, device) if rank == workers - 1 else {}
        self._head = make(self._norm.pop("head.weight"), None) if self._norm else None

    @torch.no_grad()
    def run(self, tokens: np.ndarray, lengths: list[int], taught: np.ndarray) -> list[list[Tensor]]:
        """Only the last worker gives anything: the top tokens and log-probabilities, in parts."""
        attention = PackedAttention(self._shape, lengths, self._device)
        if self._tables:
            x = embed(self._tables, to_device(tokens, self._device), attention.positions)
        else:
            x = torch.empty(len(tokens), self._shape.hidden, device=self._device)
            distributed.receive(x, distributed.rank() - 1)
        for layer, block in self._blocks.items():
            x = block(x, attention.at(layer)).output
        if not self._head:
            distributed.send(x, distributed.rank() + 1)
            return []
        x = x[to_device(np.flatnonzero(taught), self._device)]
        x = normalise(x, self._shape, self._norm, "norm")
        return [[*ranked(self._head(part))] for part in x.split(_RANKED)]


def _open(teacher: Path, placement: Placement) -> None:
    _own.append(_Part(open_teacher(teacher), open_device(distributed.share_of(placement))))


def _score(tokens: np.ndarray, lengths: list[int], taught: np.ndarray) -> list[np.ndarray]:
    (part,) = _own
    starts = np.cumsum([0, *lengths])
    ranks = []
    for batch in np.split(range(len(lengths)), np.flatnonzero(np.diff(starts[:-1] // _BATCH)) + 1):
        rows = slice(starts[batch[0]], starts[batch[-1] + 1])
        ranks += part.run(tokens[rows], [lengths[number] for number in batch], taught[rows])
    joined = [torch.cat(parts).cpu().numpy() for parts in zip(*ranks, strict=True)]
    return distributed.broadcast(joined, distributed.world_size() - 1)


def _close() -> None:
    _own.clear()
    release_memory()
