"""Runs the teacher on torch: on one device, or spread over several by accelerate."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from distill.compute.attention import rotations
from distill.compute.device import compute_dtype
from distill.compute.forward import Forward
from distill.compute.linear import PRECISIONS, MakeLinear, fastest_linear
from distill.families.shape import Shape
from distill.generate.capacity import LONGEST
from distill.generate.pages import Attend
from distill.models.weights import Weights

_FOR_WEIGHTS = 0.8  # of each GPU's free memory; the KV cache needs the rest


class Network(Protocol):
    name: str
    shape: Shape
    device: torch.device

    def __call__(
        self, tokens: Tensor, positions: Tensor, attend: Attend, layers: Sequence[int], logits: bool
    ) -> tuple[Tensor, Tensor]:
        """Gives each row's logits, if they are wanted, and what entered these `layers`."""


class OwnNetwork:
    def __init__(
        self, weights: Weights, device: torch.device, make: MakeLinear | None = None
    ) -> None:
        make = make or fastest_linear(device)
        self.name = f"torch {PRECISIONS[make]}"
        self.shape = weights.shape
        self.device = device
        self._forward = Forward(weights, device, make)
        # Making them in each step would copy their frequencies from the host, and wait for that.
        self._rotations = rotations(self.shape, torch.arange(LONGEST, device=device))

    def __call__(
        self, tokens: Tensor, positions: Tensor, attend: Attend, layers: Sequence[int], logits: bool
    ) -> tuple[Tensor, Tensor]:
        kinds = set(map(self._rotations, range(self.shape.layers)))
        turned = {kind: kind.at(positions) for kind in kinds}

        def attention(layer: int) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
            rotate = turned[self._rotations(layer)]
            return lambda q, k, v: attend(layer, rotate(q), rotate(k), v)

        x, states = self._forward(tokens, positions, attention, layers)
        return self._forward.head(x) if logits else x[:0], states


def gpu_room() -> dict[int | str, int]:
    gpus = range(torch.cuda.device_count())
    return {gpu: int(_FOR_WEIGHTS * torch.cuda.mem_get_info(gpu)[0]) for gpu in gpus}


class SpreadNetwork:
    """`placing` is for transformers' loader: `max_memory` by device, and an `offload_folder`."""

    name = "torch with accelerate"

    def __init__(self, folder: Path, device: torch.device, **placing: Any) -> None:
        from distill.compute import hooked  # takes seconds, which the other writers are spared

        options = {"dtype": compute_dtype(device), "device_map": "auto"}
        self.model = hooked.load_hooked(folder, **options, **placing)
        self._attend_with = hooked.attend_with
        self.shape = Weights(folder).shape
        self.device = device

    @torch.no_grad()
    def __call__(
        self, tokens: Tensor, positions: Tensor, attend: Attend, layers: Sequence[int], logits: bool
    ) -> tuple[Tensor, Tensor]:
        def attention(layer: int, q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
            repeats = k.shape[1] // self.shape.kv_heads  # Falcon has repeated its key heads.
            return attend(layer, q.float(), k[:, ::repeats], v[:, ::repeats])

        self._attend_with(self.model, attention)
        output = self.model(
            tokens[None],
            position_ids=positions[None],
            use_cache=False,
            output_hidden_states=bool(layers),
            logits_to_keep=0 if logits else 1,  # 0 keeps all.
        )
        entering = [output.hidden_states[layer][0].to(self.device) for layer in layers]
        states = torch.cat([tokens.new_empty(len(tokens), 0), *entering], 1).float()
        return output.logits[0].to(self.device).float(), states
