"""Medusa heads are distilled here."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from distill.compute.device import autocast
from distill.formats.cache import Role, Sample
from distill.methods.medusa.pairs import column, pairs
from distill.models.weights import Weights
from distill.train.head import HeadLearner
from distill.train.loss import Columns, Loss, loss_and_gradient

_THINNING = 2  # each head trains on one in so many of the positions of the one before


class MedusaLearner(HeadLearner):
    """The tables stay frozen. No head attends, so a batch is just a heap of positions."""

    def __init__(self, weights: Weights, device: torch.device) -> None:
        super().__init__(weights, device)
        self.trained = {n: t.requires_grad_() for n, t in self.tensors.items() if n[0].isdigit()}

    def learn(
        self, samples: list[Sample], loss: Loss, rng: np.random.Generator
    ) -> tuple[float, float]:
        total = 0.0
        flops = 0.0
        head = self.tensors["head.weight"]
        for number in range(self.shape.layers):
            hidden, top, logprob = self._guess(samples, number, Role.ASKED, rng)
            if len(hidden):
                columns = Columns(head, self.tensors["head.bias"], top)
                value, gradient = loss_and_gradient(loss, hidden, columns, logprob, self.dtype)
                hidden.backward(gradient)
                each = 4 * (head.numel() + self.shape.block_parameters)
                total = total + value
                flops = flops + each * len(hidden)
        return total, flops

    def predictions(self, samples: list[Sample]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        guesses = self._guess(samples, 0, Role.ANSWER, np.random.default_rng(0))
        for hidden, top, logprob in zip(*(x.split(512) for x in guesses), strict=True):
            head = self.tensors["head.weight"]
            bias = self.tensors["head.bias"]
            yield functional.linear(hidden, head, bias), top, logprob

    def _guess(
        self, samples: list[Sample], number: int, least: Role, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        tensors = self.tensors
        device = self.device
        states, rows = pairs(samples, number + 1, least, _THINNING**-number, rng, device)
        states = states * tensors["state_norm.weight"] + tensors["state_norm.bias"]
        tokens = tensors["embed.weight"][column(rows, "token", device).long()]
        linear, up, down = (tensors[f"{number}.{x}.weight"] for x in ("linear", "up", "down"))
        with autocast(device, self.dtype):
            inputs = torch.cat([states, tokens], 1)
            hidden = inputs @ linear.T + functional.silu(inputs @ up.T) @ down.T
        top = self.columns[column(rows, "top", device).long()]
        return hidden.float(), top, column(rows, "logprob", device).float()
