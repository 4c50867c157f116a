"""An EAGLE-3 head, set up for distillation."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from distill.compute import team
from distill.compute.block import normalise
from distill.compute.device import compute_dtype
from distill.formats.cache import Role, Sample
from distill.methods.eagle3.layout import HeadShape
from distill.methods.eagle3.unroll import Unroll
from distill.models.weights import Weights
from distill.train.batches import Batch
from distill.train.checkpoint import save_student
from distill.train.loss import Loss, all_columns, loss_and_gradient
from distill.train.optimiser import Muon

_STEP_WEIGHTS = (1, 0.7, 0.5)  # of a chain's guesses
_THINNING = 3  # each guess is trained at one in so many of the slots of the one before
_MATRICES = ("q", "k", "v", "o", "gate", "up", "down")


class HeadStudent:
    """It learns the block, and a mixing that is folded into the head. `fc` does better frozen."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._weights = weights = Weights(folder)
        assert isinstance(weights.shape, HeadShape)
        self._shape = shape = weights.shape
        self.device, self._dtype, self.context = device, compute_dtype(device), shape.context
        self.batch_tokens = 2100 if device.type == "cpu" else 4096
        self._tensors = {
            name.removeprefix("0."): torch.from_numpy(weights.read(name)).to(device)
            for name in shape.tensors()
        }
        self._head = self._tensors["head.weight"].to(self._dtype)
        self._columns = torch.full((shape.vocab,), -1, device=device)
        self._columns[weights.draft_ids()] = torch.arange(shape.draft_vocab, device=device)
        # The features were normalised when they were cached.
        self._fc = (self._tensors["fc.weight"] * self._tensors["fc_norm.weight"]).to(self._dtype)
        self._gains = torch.cat([self._tensors[f"{x}_norm.weight"] for x in ("attn", "state")])
        for name in "qkv":
            self._tensors[f"{name}.weight"] *= self._gains
        self.trained = {f"{name}.weight": self._tensors[f"{name}.weight"] for name in _MATRICES}
        self.trained["mixing"] = torch.eye(shape.hidden, device=device)
        self.sharded: set[str] = set()  # it is small enough for every worker to hold
        for weight in self.trained.values():
            weight.requires_grad_()

    def optimiser(self) -> Muon:
        return Muon(self.trained, self._dtype)

    def learn(
        self, samples: list[Sample], loss: Loss, rng: np.random.Generator
    ) -> tuple[float, float]:
        total, flops, outputs, gradients = 0.0, 0.0, [], []
        block = sum(weight.numel() for weight in self.trained.values())
        for weight, (hidden, batch) in zip(
            _STEP_WEIGHTS, self._guesses(samples, Role.ASKED, rng), strict=False
        ):
            if len(hidden):
                columns = all_columns(self._head, self._columns[batch.top])
                value, gradient = loss_and_gradient(
                    loss, hidden, columns, batch.logprob, self._dtype
                )
                total, flops = total + value, flops + 4 * self._head.numel() * len(hidden)
                outputs.append(hidden)
                gradients.append(weight * gradient)
            flops += 6 * block * batch.tokens.numel()
        torch.autograd.backward(outputs, gradients)
        return total, flops

    def predictions(self, samples: list[Sample]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        hidden, batch = next(self._guesses(samples, Role.ANSWER, np.random.default_rng(0)))
        parts = (x.split(512) for x in (hidden, self._columns[batch.top], batch.logprob))
        for part, top, logprob in zip(*parts, strict=True):
            yield (part.to(self._dtype) @ self._head.T).float(), top, logprob

    @torch.no_grad()
    def save(self, folder: Path) -> None:
        if team.rank():
            return
        head = self._tensors["head.weight"] @ self.trained["mixing"]
        tensors = self._tensors | {"head.weight": head}
        tensors |= {f"{name}.weight": tensors[f"{name}.weight"] / self._gains for name in "qkv"}

        def read(name: str) -> np.ndarray:
            return tensors[name.removeprefix("0.")].detach().cpu().numpy()

        layout = self._weights.family.hf_tensors(self._shape)
        save_student(
            self._weights.path, folder, {s.name: torch.tensor(s.pack(read)) for s in layout}
        )

    def _guesses(
        self, samples: list[Sample], least: Role, rng: np.random.Generator
    ) -> Iterator[tuple[Tensor, Batch]]:
        """For each step: the taught slots as the head reads them, and what they should say."""
        shape, tensors, device = self._shape, self._tensors, self.device
        length = max(map(len, samples))
        features = np.zeros((len(samples), length, shape.features), np.float16)
        for rows, sample in zip(features, samples, strict=True):
            rows[: len(sample)] = sample["features"]
        autocast = torch.autocast(device.type, torch.bfloat16, self._dtype == torch.bfloat16)
        states = torch.from_numpy(features).to(device, self._dtype) @ self._fc.T
        unroll = Unroll(shape, tensors)
        slots = torch.arange(length, device=device)
        for ahead in range(1, len(_STEP_WEIGHTS) + 1):
            batch = Batch.of(samples, device, least, (slots + ahead).cpu().numpy())
            with autocast:
                states = unroll.step(tensors["embed.weight"][batch.tokens], states, slots)
                final = normalise(states[batch.taught], shape, tensors, "norm")
                hidden = final @ self.trained["mixing"].T
            yield hidden.float(), batch
            kept = slice(int(rng.integers(min(_THINNING, len(slots)))), None, _THINNING)
            states, slots = states[:, kept], slots[kept]
