"""Spreads a teacher that is too large for one GPU over several, with accelerate."""

from collections.abc import Sequence
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from distill.compute.device import compute_dtype

_FOR_WEIGHTS = 0.8  # of each GPU's free memory; the KV cache needs the rest


def gpu_room() -> dict[int | str, int]:
    gpus = range(torch.cuda.device_count())
    return {gpu: int(_FOR_WEIGHTS * torch.cuda.mem_get_info(gpu)[0]) for gpu in gpus}


class SpreadEngine:
    """`placing` is for transformers' loader: `max_memory` by device, and an `offload_folder`."""

    name = "torch with accelerate"
    states: Tensor

    def __init__(
        self, folder: Path, device: torch.device, layers: Sequence[int] = (), **placing: Any
    ) -> None:
        import transformers  # takes seconds, which the other engines are spared

        transformers.utils.logging.disable_progress_bar()
        self._new_cache = transformers.DynamicCache
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=compute_dtype(device), device_map="auto", **placing
        )
        renamed = "cache" in signature(type(self.model).forward).parameters  # within version 5
        self._cache_keyword = "cache" if renamed else "past_key_values"
        self._device = device
        self._layers = layers

    def start(self, prefix: list[int], count: int, length: int) -> None:
        self._kv = self._new_cache()
        self._rows = [0]
        self._held = 1
        if prefix:
            self.step([prefix])
        self._rows = [0] * count if prefix else [*range(count)]
        self._held = 0 if prefix else count

    @torch.no_grad()
    def step(self, tokens: Sequence[Sequence[int]]) -> Tensor:
        if len(self._rows) != self._held:  # once a step, however many sequences have ended
            self._kv.reorder_cache(torch.tensor(self._rows))
            self._held = len(self._rows)
            self._rows = [*range(self._held)]
        output = self.model(
            torch.tensor(tokens, device=self._device),
            use_cache=True,
            output_hidden_states=bool(self._layers),
            logits_to_keep=1,
            **{self._cache_keyword: self._kv},
        )
        if self._layers:
            entering = [output.hidden_states[layer].to(self._device) for layer in self._layers]
            self.states = torch.cat(entering, -1).float()
        return output.logits[:, -1].float()

    def drop(self, row: int) -> None:
        self._rows[row] = self._rows[-1]
        self._rows.pop()
