"""The teacher reads text that is already there, for its distributions or its hidden states."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from distill.compute import distributed
from distill.compute.attention import PackedAttention
from distill.compute.device import open_device, own_memory
from distill.compute.forward import Forward
from distill.compute.linear import PRECISIONS, fastest_linear
from distill.formats.samples import TOP_K, Sample, with_features
from distill.generate import capacity
from distill.generate.capacity import LONGEST
from distill.llamacpp import Model, Placement, open_plain
from distill.llamacpp.contexts.layout import BATCH
from distill.models.weights import Weights, open_teacher

_GROUP = 32  # tokens
_FOR_TRAINING = 3 << 30  # bytes of a GPU are left for a head's gradients and activations


def ranked(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Gives the top tokens and log-probabilities. The best k lie in the k best groups."""
    ids = torch.arange(logits.shape[1], device=logits.device).expand_as(logits)
    if logits.shape[1] % _GROUP == 0 and (groups := logits.shape[1] // _GROUP) > TOP_K:
        best = logits.unflatten(1, (_GROUP, groups)).amax(1).topk(TOP_K, sorted=False).indices
        ids = (best[:, None] + groups * ids[:, :_GROUP, None]).flatten(1)
    values, places = logits.gather(1, ids).topk(TOP_K)
    logprob = values - logits.logsumexp(1, keepdim=True)
    return ids.gather(1, places), logprob


def normalised(states: Tensor) -> Tensor:
    """Normalises them into float16's range, and adds a column with the log of their size."""
    size = states.float().square().mean(-1, keepdim=True).clamp_min(1e-12).sqrt()
    return torch.cat([states / size, size.log()], -1).half()


def torch_reads(layers: Sequence[int]) -> bool:
    """Only llama.cpp gives the states that a few published heads read, past the last layer."""
    return [*layers] == sorted(layers) and min(layers, default=0) >= 0


def as_features(states: Tensor) -> np.ndarray:
    return normalised(states).cpu().numpy()


class Reader(ABC):
    """A head's features are what enters the teacher's `layers`."""

    name: str
    layers: Sequence[int]

    def states(self, sample: Sample) -> np.ndarray:
        parts = self._parts(sample["token"].tolist(), len(sample))
        return np.concatenate([as_features(states) for _, _, states in parts])

    def scored(self, sample: Sample) -> Sample:
        """Rows that take a loss get the teacher's distribution. With `layers`, all get features."""
        sample = with_features(sample, None)
        features = []
        first = int((sample["role"] > 0).argmax())
        for end, logits, states in self._parts(sample["token"].tolist(), first):
            if len(logits):
                rows = sample[end - len(logits) : end]
                rows["top"], rows["logprob"] = (x.cpu().numpy() for x in ranked(logits))
            features += [as_features(states)] if self.layers else []
        return with_features(sample, np.concatenate(features)) if features else sample

    @abstractmethod
    def _parts(self, tokens: list[int], first: int) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Gives each part's end, its logits from row `first` on, and its states."""


class LlamaCppReader(Reader):
    name = "llama.cpp"

    def __init__(self, model: Model, threads: int, layers: Sequence[int] = ()) -> None:
        self.layers = layers
        self._model = model
        self._threads = threads
        self._open(min(BATCH, model.trained_context))

    def _open(self, size: int) -> None:
        self._slot = open_plain(self._model, size, self._threads, shows_layers=bool(self.layers))
        self._slot.context.taps.watch(self.layers)

    def _parts(self, tokens: list[int], first: int) -> Iterator[tuple[int, Tensor, Tensor]]:
        if len(tokens) > self._slot.size:
            del self._slot  # one KV cache at a time
            self._open(1 << (len(tokens) - 1).bit_length())
        taps = self._slot.context.taps
        self._slot.rewind(0)
        for start in range(0, len(tokens), BATCH):
            end = start + len(part := tokens[start : start + BATCH])
            wanted = min(max(end - first, 0), len(part))
            logits = self._slot.feed(part, len(part) if taps.needs_logits else wanted)
            states = [taps.rows(layer, slice(0, len(part))) for layer in self.layers]
            joined = np.hstack([np.empty((len(part), 0), np.float32), *states])
            yield end, torch.from_numpy(logits[len(logits) - wanted :]), torch.from_numpy(joined)


class TorchReader(Reader):
    def __init__(self, teacher: Weights, device: torch.device, layers: Sequence[int] = ()) -> None:
        self.layers = layers
        self._forward = Forward(teacher, device, make := fastest_linear(device))
        self.name = f"torch {PRECISIONS[make]}"

    def _parts(self, tokens: list[int], first: int) -> Iterator[tuple[int, Tensor, Tensor]]:
        forward = self._forward
        attention = PackedAttention(forward.shape, [len(tokens)], forward.device)
        given = torch.tensor(tokens, device=forward.device)
        x, states = forward(given, attention.positions, attention.at, self.layers)
        for start in range(0, len(tokens), BATCH):
            end = min(start + BATCH, len(tokens))
            wanted = x[max(start, first) : end]
            yield end, forward.head(wanted) if len(wanted) else wanted, states[start:end]


@dataclass(frozen=True)
class Teacher:
    """Says where any worker finds the teacher, and how it should run it."""

    weights: Path
    target: Path
    placement: Placement
    layers: Sequence[int]

    def reader(self) -> Reader:
        """torch reads on a GPU that llama.cpp can't use, or that is one worker's own."""
        placement = distributed.share_of(self.placement)
        device = open_device(placement)
        if (gpu := own_memory(device)) and (
            distributed.world_size() > 1 or not placement.gpu_layers
        ):
            teacher = open_teacher(self.weights)
            is_readable = torch_reads(self.layers) and not teacher.opaque
            if is_readable and capacity.suits_torch(teacher.shape, gpu[0]):
                return TorchReader(teacher, device, self.layers)
        model = placement.load(self.target, LONGEST, _FOR_TRAINING * bool(self.layers))
        return LlamaCppReader(model, placement.threads, self.layers)
