"""Medusa heads: their first weights, and how they are distilled."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from distill.compute import team
from distill.compute.block import head_of, load_outer, standardise
from distill.compute.device import compute_dtype
from distill.formats.cache import Role, Sample
from distill.methods.eagle3.layout import HeadShape
from distill.models.weights import Read, Weights
from distill.train.checkpoint import save_student
from distill.train.fitting import fit, whitening
from distill.train.loss import Columns, Loss, loss_and_gradient
from distill.train.optimiser import Muon

_ROWS = 32_000  # to fit on
_LEVELLING = 0.5  # of the embedding's directions
_THINNING = 2  # each head trains on one in so many of the positions of the one before


def first_heads(
    teacher: Weights,
    shape: HeadShape,
    draft_ids: np.ndarray,
    samples: list[Sample],
    device: torch.device,
    seed: int,
) -> Read:
    """Each starts as the best linear guess at the teacher's later state, read by its own head."""
    outer, random = load_outer(teacher, device), torch.Generator().manual_seed(seed)
    share = min(_ROWS / sum(int(np.count_nonzero(sample["role"])) for sample in samples), 1)
    rng = np.random.default_rng(seed)
    states, rows = _pairs(samples, 1, Role.ASKED, share, rng, device)
    gain = 1 / states.std(0).clamp_min(1e-4)
    mean, table = states.mean(0), standardise(outer["embed.weight"][: shape.vocab], shape)
    seen = table[_column(rows, "token", device).long()]
    table = table - seen.mean(0)
    into = whitening(torch.cat([seen - seen.mean(0), table[::4]]), shape.hidden, _LEVELLING)[0]
    table = standardise(table @ into, shape)
    head = head_of(outer)
    head = (head - head[draft_ids].mean(0))[draft_ids] * _loudness(head, rows, device)
    tensors = {
        "embed.weight": table,
        "state_norm.weight": gain,
        "state_norm.bias": -mean * gain,
        "head.weight": head / gain,
        "head.bias": head @ mean,
    }
    for number in range(shape.layers):
        states, rows = _pairs(samples, number + 1, Role.ASKED, share, rng, device)
        inputs = torch.cat(
            [(states - mean) * gain, table[_column(rows, "token", device).long()]], 1
        )
        later = (_column(rows, "features", device).float() - mean) * gain
        tensors[f"{number}.linear.weight"] = fit(inputs, later)
        up = torch.randn(shape.ffn, inputs.shape[1], generator=random) / inputs.shape[1] ** 0.5
        tensors[f"{number}.up.weight"] = up
        tensors[f"{number}.down.weight"] = torch.zeros(shape.hidden, shape.ffn)
    return lambda name: tensors[name].cpu().numpy()


class MedusaStudent:
    """The tables stay frozen. No head attends, so a batch is just a heap of positions."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._weights = weights = Weights(folder)
        self._count, self.context = weights.shape.layers, weights.shape.context
        self.device, self._dtype, self.batch_tokens = device, compute_dtype(device), 2100
        self._tensors = {
            name: torch.from_numpy(weights.read(name)).to(device)
            for name in weights.shape.tensors()
        }
        self._columns = torch.full((weights.shape.vocab,), -1, device=device)
        ids = weights.draft_ids()
        self._columns[ids] = torch.arange(len(ids), device=device)
        self.trained = {n: t.requires_grad_() for n, t in self._tensors.items() if n[0].isdigit()}
        self.sharded: set[str] = set()

    def optimiser(self) -> Muon:
        return Muon(self.trained, self._dtype)

    def learn(
        self, samples: list[Sample], loss: Loss, rng: np.random.Generator
    ) -> tuple[float, float]:
        total, flops, head = 0.0, 0.0, self._tensors["head.weight"]
        for number in range(self._count):
            hidden, top, logprob = self._guess(samples, number, Role.ASKED, rng)
            if len(hidden):
                columns = Columns(head, self._tensors["head.bias"], top)
                value, gradient = loss_and_gradient(loss, hidden, columns, logprob, self._dtype)
                hidden.backward(gradient)
                each = 4 * (head.numel() + self._weights.shape.block_parameters)
                total, flops = total + value, flops + each * len(hidden)
        return total, flops

    def predictions(self, samples: list[Sample]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        guesses = self._guess(samples, 0, Role.ANSWER, np.random.default_rng(0))
        for hidden, top, logprob in zip(*(x.split(512) for x in guesses), strict=True):
            head, bias = self._tensors["head.weight"], self._tensors["head.bias"]
            yield functional.linear(hidden, head, bias), top, logprob

    def save(self, folder: Path) -> None:
        if not team.rank():
            layout = self._weights.family.hf_tensors(self._weights.shape)
            tensors = {stored.name: self._tensors[stored.parts[0]].detach() for stored in layout}
            save_student(self._weights.path, folder, tensors)

    def _guess(
        self, samples: list[Sample], number: int, least: Role, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        tensors, device = self._tensors, self.device
        states, rows = _pairs(samples, number + 1, least, _THINNING**-number, rng, device)
        states = states * tensors["state_norm.weight"] + tensors["state_norm.bias"]
        tokens = tensors["embed.weight"][_column(rows, "token", device).long()]
        linear, up, down = (tensors[f"{number}.{x}.weight"] for x in ("linear", "up", "down"))
        with torch.autocast(device.type, torch.bfloat16, self._dtype == torch.bfloat16):
            inputs = torch.cat([states, tokens], 1)
            hidden = inputs @ linear.T + functional.silu(inputs @ up.T) @ down.T
        top = self._columns[_column(rows, "top", device).long()]
        return hidden.float(), top, _column(rows, "logprob", device).float()


def _pairs(
    samples: list[Sample],
    ahead: int,
    least: Role,
    share: float,
    rng: np.random.Generator,
    device: torch.device,
) -> tuple[Tensor, np.ndarray]:
    """A `share` of the states from which the teacher wrote, and its rows so far `ahead` of each."""
    states, rows = [], []
    for sample in samples:
        taught = (sample["role"][:-ahead] > 0) & (sample["role"][ahead:] >= least)
        at = np.flatnonzero(taught & (rng.random(len(taught)) < share))
        states.append(sample["features"][at])
        rows.append(sample[at + ahead])
    return torch.from_numpy(np.concatenate(states)).to(device).float(), np.concatenate(rows)


def _column(rows: np.ndarray, name: str, device: torch.device) -> Tensor:
    return torch.from_numpy(rows[name].copy()).to(device)


def _loudness(head: Tensor, rows: np.ndarray, device: torch.device) -> Tensor:
    """Cached states are normalised. This restores their usual size, from the teacher's odds."""
    rows = rows[:: len(rows) // 512 + 1]
    top, logprob = (_column(rows, name, device)[:, :4] for name in ("top", "logprob"))
    logits = torch.einsum("rkw,rw->rk", head[top.long()], _column(rows, "features", device).float())
    ours, theirs = (x - x.mean(1, keepdim=True) for x in (logits, logprob.float()))
    return (ours * theirs).sum() / ours.square().sum().clamp_min(1e-12)
