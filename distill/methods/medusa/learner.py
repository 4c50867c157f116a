"""Medusa heads are distilled here."""

from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional

from distill.compute.device import autocast, to_device
from distill.models.weights import Weights
from distill.train.batches import Batch
from distill.train.head import HeadLearner
from distill.train.learner import Guesses

_THINNING = 2  # each head trains on one in so many of the positions of the one before


class MedusaLearner(HeadLearner):
    """The tables stay frozen. No head attends, so a batch is just a heap of positions."""

    def __init__(self, weights: Weights, device: torch.device) -> None:
        super().__init__(weights, device)
        self.trained = {n: t.requires_grad_() for n, t in self.tensors.items() if n[0].isdigit()}

    def guesses(self, batch: Batch, rng: np.random.Generator | None) -> Iterator[Guesses]:
        tensors, device = self.tensors, self.device
        features, tokens = batch.field("features"), batch.field("token").astype(np.int64)
        written = np.flatnonzero(batch.field("role"))
        for number in range(self.shape.layers):
            slots = written[batch.followed(written, number + 1)]
            if rng:
                slots = slots[rng.random(len(slots)) < _THINNING**-number]
                self.flops += 4 * self.shape.block_parameters * len(slots)
            rows = slots + number + 1
            states = to_device(features[slots], device).float()
            states = states * tensors["state_norm.weight"] + tensors["state_norm.bias"]
            embedded = tensors["embed.weight"].index_select(0, to_device(tokens[rows], device))
            linear, up, down = (tensors[f"{number}.{x}.weight"] for x in ("linear", "up", "down"))
            with autocast(device, self.dtype):
                inputs = torch.cat([states, embedded], 1)
                hidden = inputs @ linear.T + functional.silu(inputs @ up.T) @ down.T
            yield Guesses(hidden, rows)
