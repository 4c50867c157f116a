"""Adam trains students that start from a teacher's weights, and Muon trains fresh heads."""

import re
from collections.abc import Sequence
from math import gcd
from typing import Protocol

import torch
from torch import Tensor

_FIRST_LAYER_SHARE = 0.1  # all later layers depend on the early ones, so those move least
_VECTOR_FACTOR = 3.0
_MOMENTUM = 0.9
_QUINTIC = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5
_BLOCK = 512


class Optimiser(Protocol):
    def step(self, rate: float) -> None:
        """Updates the weights, and clears the gradients."""

    def state(self) -> dict[str, Tensor]: ...

    def restore(self, state: dict[str, Tensor]) -> None: ...


class Together:
    """Muon has the matrices, and Adam the rest. Only Adam's state has slashes in its names."""

    def __init__(self, muon: "Muon", adam: "RelativeAdam") -> None:
        self._muon = muon
        self._adam = adam

    def step(self, rate: float) -> None:
        self._muon.step(rate)
        self._adam.step(rate)

    def state(self) -> dict[str, Tensor]:
        return self._muon.state() | self._adam.state()

    def restore(self, state: dict[str, Tensor]) -> None:
        self._muon.restore(state)
        self._adam.restore({name: value for name, value in state.items() if "/" in name})


class Muon:
    """Steps along orthogonalised momentum (Jordan et al., 2024), scaled like Adam's step.

    torch's own takes three to five times as long on a CPU, since it iterates on whole matrices.
    It also insists on bfloat16, which most CPUs only emulate.
    """

    def __init__(self, weights: dict[str, Tensor], dtype: torch.dtype) -> None:
        self._weights = weights
        self._dtype = dtype
        self._momenta = {name: torch.zeros_like(weight) for name, weight in weights.items()}

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for name, weight in self._weights.items():
            if (gradient := weight.grad) is not None:
                momentum = self._momenta[name].lerp_(gradient, 1 - _MOMENTUM)
                step = _newton_schulz(gradient.lerp_(momentum, _MOMENTUM).to(self._dtype))
                weight.add_(step, alpha=-0.2 * rate * max(weight.shape) ** 0.5)
            weight.grad = None

    def state(self) -> dict[str, Tensor]:
        return self._momenta

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, momentum in self._momenta.items():
            momentum.copy_(state[name])


def _newton_schulz(matrix: Tensor) -> Tensor:
    """Iterates toward an orthogonal matrix in blocks, which costs under half as much."""
    if matrix.shape[0] >= matrix.shape[1]:
        return _newton_schulz_rows(matrix.T.contiguous()).T
    return _newton_schulz_rows(matrix)


def _newton_schulz_rows(matrix: Tensor) -> Tensor:
    blocks = matrix.unflatten(0, (-1, gcd(len(matrix), _BLOCK)))
    (a, b, c) = _QUINTIC
    blocks = blocks / blocks.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    for _ in range(_ITERATIONS):
        gram = blocks @ blocks.mT
        blocks = blocks.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), blocks, beta=a)
    return blocks.flatten(0, 1)


class RelativeAdam:
    """Each weight's step is in proportion to the size of its row.

    Refitted matrices differ in scale by orders of magnitude: no absolute rate suits them all.
    """

    def __init__(self, weights: dict[str, Tensor], scales: dict[str, Tensor]) -> None:
        self._weights = weights
        self._scales = scales
        self._steps = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        # At a rate and a decay of 1, torch's fused kernel leaves just Adam's step in `_steps`.
        self._adam = torch.optim.AdamW(
            self._steps.values(), lr=1, betas=(0.85, 0.98), eps=1e-12, weight_decay=1, fused=True
        )

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for name, weight in self._weights.items():
            self._steps[name].grad = weight.grad
            weight.grad = None
        self._adam.step()
        self._adam.zero_grad()
        for name, weight in self._weights.items():
            weight.addcmul_(self._steps[name], self._scales[name], value=rate)

    def state(self) -> dict[str, Tensor]:
        return {
            f"{kind}/{name}": value
            for name, step in self._steps.items()
            for kind, value in self._adam.state.get(step, {}).items()
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        for key, value in state.items():
            kind, name = key.split("/")
            step = self._steps[name]
            self._adam.state[step][kind] = value.to(step.device, copy=True)


def rising_shares(layers: int) -> list[float]:
    """Gives each layer's share of the rate."""
    return [_FIRST_LAYER_SHARE ** (down / max(layers - 1, 1)) for down in range(layers)][::-1]


def step_scale(name: str, weight: Tensor, shares: Sequence[float], bias: Tensor | None) -> Tensor:
    """Gives the size of a step for each row. Where `weight` is a shard of a `bias`, give that."""
    layer = re.search(r"\.(\d+)\.", name)
    depth = shares[int(layer[1])] if layer else max(shares[-1], _FIRST_LAYER_SHARE)
    if weight.dim() > 1:
        return depth * weight.square().mean(-1, keepdim=True).sqrt()
    if not name.endswith("bias"):
        return depth * _VECTOR_FACTOR * weight.abs()
    size = float((weight if bias is None else bias).square().mean().sqrt())
    return torch.full_like(weight, depth * _VECTOR_FACTOR * max(size, 0.01))
