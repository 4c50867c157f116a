"""Scores students against their teacher on held-out text, a block at a time."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from distill.compute.block import (
    Block,
    Source,
    embed,
    load_block,
    load_embedding,
    load_head,
    normalise,
)
from distill.compute.device import is_cpu
from distill.compute.linear import Linear, MakeLinear, exact_linear, fastest_linear, weight_bytes
from distill.formats.pruning import Score
from distill.formats.samples import Sample
from distill.models.weights import Weights
from distill.pruning.choosing.search import require_finite
from distill.pruning.students import Shortened
from distill.pruning.trace import Chunk, chunks_of
from distill.util.machine import free_memory

_ROWS = 128  # of logits at a time

Student = TypeVar("Student", bound=Source)


class Judge:
    """It multiplies as `make` does. With `keep`, the teacher stays in memory between calls."""

    def __init__(
        self,
        teacher: Weights,
        device: torch.device,
        make: MakeLinear = exact_linear,
        keep: bool = False,
    ) -> None:
        self._teacher = teacher
        self._device = device
        self._make = make
        self._head_make = make if keep else exact_linear  # Packing it takes several times its size.
        self.block: Callable[[int], Block] = cache(self._block) if keep else self._block
        self._head_of: Callable[[Source], Linear] = self._head
        if keep:
            own = self._head(teacher)
            self._head_of = lambda model: own if model is teacher else self._head(model)

    @classmethod
    def quick(cls, teacher: Weights, device: torch.device) -> "Judge":
        fits = 4 * weight_bytes(device) * teacher.shape.parameters < free_memory()
        return cls(teacher, device, fastest_linear(device), keep=fits and is_cpu(device))

    def ranked(self, students: list[Student], samples: list[Sample]) -> list[Student]:
        """Puts the nearest to the teacher first."""
        if len(students) == 1:
            return students
        scores = dict(zip(students, self.scores(students, samples), strict=True))
        return sorted(students, key=lambda student: scores[student].kl)

    @torch.no_grad()
    def scores(self, students: Sequence[Source], samples: list[Sample]) -> list[Score]:
        """Tokens count where the one before has a role."""
        shortened = [s for s in students if isinstance(s, Shortened) and s.teacher is self._teacher]
        chunks = list(chunks_of(samples, self._teacher.shape, self._device))
        wanted, finals = self._together(shortened, chunks)
        finals |= {s: self._alone(s, samples) for s in students if s not in finals}
        head = self._head_of(self._teacher)
        heads = [head if s in shortened else self._head_of(s) for s in students]
        tokens = torch.cat([chunk.tokens for chunk in chunks])
        counts = np.concatenate([np.append(sample["role"][:-1] > 0, False) for sample in samples])
        rows = torch.from_numpy(np.flatnonzero(counts)).to(self._device)
        sums = torch.zeros(len(students), 3)
        for part in rows.split(_ROWS):
            teacher = head(wanted[part]).log_softmax(1)
            chances = teacher.exp()
            entropy = -torch.linalg.vecdot(chances, teacher).sum()
            require_finite(self._teacher.name, float(entropy))
            likeliest = teacher.max(1).indices
            for total, student, own in zip(sums, students, heads, strict=True):
                logprobs = own(finals[student][part]).log_softmax(1)
                loss = -logprobs.gather(1, tokens[part + 1, None]).sum()
                kl = -chances.flatten() @ logprobs.flatten() - entropy
                agreed = (logprobs.max(1).indices == likeliest).sum()
                total += torch.stack([loss, kl, agreed]).cpu()
        return [Score.of(*means) for means in (sums / len(rows)).tolist()]

    def _together(
        self, students: list[Shortened], chunks: list[Chunk]
    ) -> tuple[Tensor, dict[Source, Tensor]]:
        """Runs the teacher, and each student from the layer where it first differs."""
        shape = self._teacher.shape
        stream = self._embedded(self._teacher, chunks)
        streams: dict[Source, list[Tensor]] = {}
        for layer in range(shape.layers):
            block = self.block(layer)
            for student in students:
                names = (name for name in student.changed if name.startswith(f"{layer}."))
                changed = {n.partition(".")[2]: student.changed[n].to(self._device) for n in names}
                if changed or layer in student.dropped or layer in student.growth:
                    streams.setdefault(student, stream)
                if student in streams and layer not in student.dropped:
                    own = self._block(layer, changed) if changed else block
                    grown = student.growth.get(layer, 1)
                    streams[student] = [
                        grown * x for x in _run(own, layer, streams[student], chunks)
                    ]
                    del own
            stream = _run(block, layer, stream, chunks)
            del block  # before the next is read
        return torch.cat(stream), {s: torch.cat(streams.get(s, stream)) for s in students}

    def _alone(self, model: Source, samples: list[Sample]) -> Tensor:
        chunks = list(chunks_of(samples, model.shape, self._device))
        stream = self._embedded(model, chunks)
        for layer in range(model.shape.layers):
            tensors = load_block(model, layer, self._device)
            stream = _run(Block(model.shape, tensors, self._make), layer, stream, chunks)
        return torch.cat(stream)

    def _embedded(self, model: Source, chunks: list[Chunk]) -> list[Tensor]:
        tables = load_embedding(model, self._device)
        return [embed(tables, chunk.tokens, chunk.attend.positions) for chunk in chunks]

    def _block(self, layer: int, changed: dict[str, Tensor] | None = None) -> Block:
        tensors = load_block(self._teacher, layer, self._device)
        return Block(self._teacher.shape, ChainMap(changed or {}, tensors), self._make)  # type: ignore[arg-type]

    def _head(self, model: Source) -> Linear:
        tensors = load_head(model, self._device)
        linear = self._head_make(tensors.pop("head.weight"), None)
        return lambda x: linear(normalise(x, model.shape, tensors, "norm"))


def _run(block: Block, layer: int, stream: list[Tensor], chunks: list[Chunk]) -> list[Tensor]:
    return [block(x, c.attend.at(layer)).output for x, c in zip(stream, chunks, strict=True)]
