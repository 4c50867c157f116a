"""Distils an EAGLE-3 head."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from distill.compute.block import Tensors, normalise
from distill.compute.device import autocast, is_cpu
from distill.formats.cache import Role, Sample
from distill.methods.eagle3.unroll import Unroll
from distill.models.weights import Weights
from distill.train.batches import Batch
from distill.train.head import HeadLearner
from distill.train.loss import Loss, all_columns, loss_and_gradient

_STEP_WEIGHTS = (1, 0.7, 0.5)  # of a chain's guesses
_THINNING = 3  # each guess is trained at one in so many of the slots of the one before
_MATRICES = ("q", "k", "v", "o", "gate", "up", "down")


class Eagle3Learner(HeadLearner):
    """It learns the block, and a mixing that is folded into the head. `fc` does better frozen."""

    def __init__(self, weights: Weights, device: torch.device) -> None:
        super().__init__(weights, device)
        if not is_cpu(device):
            self.batch_tokens = 4096
        self.tensors = tensors = {n.removeprefix("0."): x for n, x in self.tensors.items()}
        self._head = tensors["head.weight"].to(self.dtype)
        # The features were normalised when they were cached.
        self._fc = (tensors["fc.weight"] * tensors["fc_norm.weight"]).to(self.dtype)
        self._gains = torch.cat([tensors[f"{x}_norm.weight"] for x in ("attn", "state")])
        for name in "qkv":
            tensors[f"{name}.weight"] *= self._gains
        self.trained = {f"{name}.weight": tensors[f"{name}.weight"] for name in _MATRICES}
        self.trained["mixing"] = torch.eye(self.shape.hidden, device=device)
        for weight in self.trained.values():
            weight.requires_grad_()

    def learn(
        self, samples: list[Sample], loss: Loss, rng: np.random.Generator
    ) -> tuple[float, float]:
        total = 0.0
        flops = 0.0
        outputs = []
        gradients = []
        block = sum(weight.numel() for weight in self.trained.values())
        for weight, (hidden, batch) in zip(
            _STEP_WEIGHTS, self._guesses(samples, Role.ASKED, rng), strict=False
        ):
            if len(hidden):
                columns = all_columns(self._head, self.columns[batch.top])
                value, gradient = loss_and_gradient(
                    loss, hidden, columns, batch.logprob, self.dtype
                )
                total = total + value
                flops = flops + 4 * self._head.numel() * len(hidden)
                outputs.append(hidden)
                gradients.append(weight * gradient)
            flops += 6 * block * batch.tokens.numel()
        torch.autograd.backward(outputs, gradients)
        return total, flops

    def predictions(self, samples: list[Sample]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        hidden, batch = next(self._guesses(samples, Role.ANSWER, np.random.default_rng(0)))
        parts = (x.split(512) for x in (hidden, self.columns[batch.top], batch.logprob))
        for part, top, logprob in zip(*parts, strict=True):
            yield (part.to(self.dtype) @ self._head.T).float(), top, logprob

    def final_tensors(self) -> Tensors:
        head = self.tensors["head.weight"] @ self.trained["mixing"]
        tensors = self.tensors | {"head.weight": head}
        tensors |= {f"{name}.weight": tensors[f"{name}.weight"] / self._gains for name in "qkv"}
        return {name: tensors[name.removeprefix("0.")] for name in self.shape.tensors()}

    def _guesses(
        self, samples: list[Sample], least: Role, rng: np.random.Generator
    ) -> Iterator[tuple[Tensor, Batch]]:
        """Yields each step's hidden states that take a loss, and what they should predict."""
        shape = self.shape
        tensors = self.tensors
        device = self.device
        length = max(map(len, samples))
        features = np.zeros((len(samples), length, self._fc.shape[1]), np.float16)
        for rows, sample in zip(features, samples, strict=True):
            rows[: len(sample)] = sample["features"]
        states = torch.from_numpy(features).to(device, self.dtype) @ self._fc.T
        unroll = Unroll(shape, tensors)
        slots = torch.arange(length, device=device)
        for ahead in range(1, len(_STEP_WEIGHTS) + 1):
            batch = Batch.of(samples, device, least, (slots + ahead).cpu().numpy())
            with autocast(device, self.dtype):
                states = unroll.step(tensors["embed.weight"][batch.tokens], states, slots)
                final = normalise(states[batch.has_loss], shape, tensors, "norm")
                hidden = final @ self.trained["mixing"].T
            yield hidden.float(), batch
            kept = slice(int(rng.integers(min(_THINNING, len(slots)))), None, _THINNING)
            states = states[:, kept]
            slots = slots[kept]
