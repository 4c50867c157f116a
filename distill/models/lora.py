"""Reads a LoRA adapter's changes, and applies them to a matrix as peft does."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from distill.formats.gguf_file import Tensor
from distill.formats.safetensors_file import map_shard
from distill.models.checkpoint import sees, usual_name
from distill.util.errors import DistillError
from distill.util.files import read_json

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
WAY_OUT = "Merge it with peft's merge_and_unload, and give the folder that you save."

_KEY = re.compile(r"base_model\.model\.(.+?)\.(?:lora_((?:embedding_)?[AB])(?:\.weight)?|(\w+))")
# These starts leave the base as it is. Of the others, only PiSSA's and OLoRA's can be repeated.
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_STARTS = (*_PLAIN_STARTS, "pissa", "olora")
_VARIANT = re.compile(r"use_.*|.*_config|alora_.*|layer_replication|target_parameters|lora_bias")
# The configs here only set up a start, or the training.
_HARMLESS = re.compile(r"use_rslora|(eva|loftq|corda|astra|lora_ga|megatron)_config")


@dataclass(frozen=True)
class Change:
    module: str  # as the adapter names it
    tensors: dict[str, Tensor] = field(default_factory=dict)  # A and B, or "all" for a new one


class Lora:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.settings: dict[str, Any] = read_json(folder / CONFIG)
        self._start = str(self.settings.get("init_lora_weights", True)).lower()
        self._require_plain()
        if not (folder / WEIGHTS).is_file():
            raise DistillError(f"{folder} has no {WEIGHTS}, and no pickle is loaded. {WAY_OUT}")
        self.changes: dict[str, Change] = {}  # by the base's tensor
        for key, tensor in map_shard(folder / WEIGHTS).items():
            if sees(key):
                continue
            match = _KEY.fullmatch(key.replace(".base_layer.", "."))
            if not match or (match[3] and ("lora" in key or match[3] not in ("weight", "bias"))):
                raise self._refusal(f"it has the tensor {key}")
            name = usual_name(f"{match[1]}.{match[3] or 'weight'}")
            self.changes.setdefault(name, Change(match[1])).tensors[match[2] or "all"] = tensor

    def applied(self, name: str, old: Tensor, transposed: bool) -> np.ndarray:
        """Gives a changed tensor. A `transposed` matrix is stored as [in, out]."""
        change = self.changes[name]
        factors = [
            change.tensors[side].floats() for side in sorted(change.tensors.keys() - {"all"})
        ]
        if not factors:
            return old.floats()
        transposed |= "embedding_A" in change.tensors
        weight = old.floats().T if transposed else old.floats()
        rank = len(factors[0])
        if [x.shape for x in factors] != [(rank, weight.shape[-1]), (len(weight), rank)]:
            raise DistillError(
                f"{self.folder} does not fit its base at {name}. Check its {CONFIG}."
            )
        scale = self._scale(change.module, rank)
        weight += scale * (factors[1] @ factors[0]) - self._taken_out(weight, rank, scale)
        return np.ascontiguousarray(weight.T if transposed else weight)

    def _scale(self, module: str, rank: int) -> float:
        patterns = self.settings.get("alpha_pattern") or {}
        alphas = (x for key, x in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(alphas, self.settings.get("lora_alpha", 8))
        return alpha / rank ** (0.5 if self.settings.get("use_rslora") else 1)

    def _taken_out(self, weight: np.ndarray, rank: int, scale: float) -> np.ndarray | float:
        """Gives the adapter's starting value, if peft takes that out of the base as it loads."""
        if self._start == "pissa":  # the largest singular values
            basis = np.linalg.svd(weight, full_matrices=False).U[:, :rank]
            return basis @ (basis.T @ weight)
        if self._start == "olora":  # the first part of a QR decomposition
            basis = np.linalg.qr(weight[:, :rank]).Q
            return scale * basis @ (basis.T @ weight)
        return 0

    def _require_plain(self) -> None:
        if (kind := self.settings.get("peft_type")) != "LORA":
            raise self._refusal(f"its peft_type is {kind}")
        if self._start not in _STARTS:
            raise self._refusal(f"its init_lora_weights, {self._start}, changes the base")
        for key, value in self.settings.items():
            if value and _VARIANT.fullmatch(key) and not _HARMLESS.fullmatch(key):
                raise self._refusal(f"it sets {key}")

    def _refusal(self, cause: str) -> DistillError:
        return DistillError(f"{self.folder} is not a plain LoRA adapter: {cause}. {WAY_OUT}")
