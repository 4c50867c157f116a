"""Fits the attention with which a head copies: it finds where the text went on as it will now.

It starts by matching the state that a token should lead to against the earlier states. A few
seconds on its own loss then teach it more than the head's whole training would.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distill.compute.block import standardise
from distill.compute.device import autocast, compute_dtype, to_device
from distill.compute.fitting import fit
from distill.families.shape import Shape
from distill.formats.samples import Sample

_LONGEST = 1024  # tokens of a sample
_PASSES = 2
_RATE = 1.5e-3
_ELSEWHERE = 0.02  # the chance that the rest of the head gives a token
_KEY_SIZE = 0.7  # beside the content's 1, in each channel


class Text(NamedTuple):
    features: Tensor  # [rows, directions], whitened
    tokens: Tensor  # the one after each row
    asking: Tensor  # the rows whose next token has a label
    labels: Tensor  # the teacher's choice after those tokens

    @classmethod
    def of(cls, sample: Sample, whiten: Tensor) -> "Text":
        first = max(int((sample["role"] > 0).argmax()) - _LONGEST * 3 // 4, 0)
        sample = sample[first : first + _LONGEST]
        asking = np.flatnonzero(sample["role"][1:])
        device, dtype = whiten.device, compute_dtype(whiten.device)
        features = torch.from_numpy(sample["features"][:-1].copy()).to(device, dtype)
        indices = sample["token"][1:], asking, sample["top"][asking + 1, 0]
        return cls(
            features @ whiten.to(dtype),
            *(to_device(own.astype(np.int64), device) for own in indices),
        )


class Pointer:
    """A state has its `contents`, a map of whitened features, and then `size` keyed channels."""

    def __init__(self, shape: Shape, size: int, contents: Tensor, table: Tensor) -> None:
        self._shape = shape
        self._contents = contents
        self._table = table
        self._key = contents.new_zeros(size, contents.shape[1])
        self._query = contents.new_zeros(size, 2 * shape.hidden)

    def start(self, features: Tensor, tokens: Tensor, next_features: Tensor) -> None:
        """The keys are the directions of a state that its token and the state before foretell."""
        inputs = torch.cat([self._table[tokens], features @ self._contents.T], 1)
        foretold = inputs @ fit(inputs, next_features).T
        foretold -= foretold.mean(0)
        directions = torch.linalg.eigh((foretold.T @ foretold).cpu().double())[1].flip(1).T
        best = directions[: len(self._key)]
        self._key[: len(best)] = best
        inputs = torch.cat([self._table[tokens], self._states(features)], 1)
        self._query = fit(inputs, next_features @ self._key.T)

    def learn(self, texts: list[Text], seed: int) -> None:
        weights = [self._key.requires_grad_(), self._query.requires_grad_()]
        optimiser = torch.optim.Adam(weights)
        order = np.random.default_rng(seed).permutation(len(texts)).tolist() * _PASSES
        for step, number in enumerate(order):
            optimiser.param_groups[0]["lr"] = _RATE * (1 - step / len(order))
            self._loss(texts[number]).backward()
            optimiser.step()
            optimiser.zero_grad()
        self._key, self._query = (weight.detach() for weight in weights)

    def result(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the map to a whole state, and the queries. A score is their plain product."""
        shrink = _KEY_SIZE / (features @ self._key.T).std().clamp_min(1e-6)
        fc = torch.cat([self._contents, shrink * self._key])
        old, new = self._states(features), standardise(features @ fc.T, self._shape)
        factors = (old * new).sum(0) / new.square().sum(0).clamp_min(1e-12)
        query = self._query * torch.cat([torch.ones_like(factors), factors])
        return fc, query * factors[-len(query) :, None] / len(query) ** 0.5

    def _states(self, features: Tensor) -> Tensor:
        parts = [features @ self._contents.T, features @ self._key.T]
        return standardise(torch.cat(parts, 1).float(), self._shape)

    def _loss(self, text: Text) -> Tensor:
        device = self._key.device
        with autocast(device, text.features.dtype):
            states = self._states(text.features)
            inputs = torch.cat([self._table[text.tokens[text.asking]], states[text.asking]], 1)
            scores = inputs @ self._query.T @ states[:, -len(self._key) :].T
        is_later = torch.arange(len(states), device=device) > text.asking[:, None]
        weights = (
            (scores.float() / len(self._key) ** 0.5).masked_fill(is_later, -torch.inf).softmax(1)
        )
        found = (weights * (text.tokens == text.labels[:, None])).sum(1)
        return -(found + _ELSEWHERE).log().sum() / _LONGEST
