"""Medusa heads, which llama.cpp can't load, run on its matrix products."""

from math import prod
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType

from distill.families.shape import DRAFT_IDS
from distill.formats.gguf_file import GGUFFile
from distill.formats.quant import WRITABLE
from distill.llamacpp.bindings.product import product
from distill.llamacpp.devices.gpus import roomiest
from distill.llamacpp.model import Model
from distill.llamacpp.residence import in_memory
from distill.util.errors import DistillError, WrongTarget

_MATRICES = ("linear", "ffn_up", "ffn_down")


class MedusaFile:
    def __init__(self, path: Path, gpu_layers: int = 0) -> None:
        self.gpu_layers = gpu_layers
        self.name = str(path)
        self.file = GGUFFile(path)
        try:
            self.count: int = self.file.get("medusa.block_count")
            self.width = self.file.tensors["token_embd.weight"].dims[1]
            valid = self.count > 0 and self._is_whole()
        except (KeyError, TypeError, IndexError, ValueError):
            valid = False
        if not valid:
            raise DistillError(f"{self.name} does not hold valid Medusa heads. Export it again.")

    @property
    def step_bytes(self) -> int:
        read = ("output.weight", "blk.0.")
        return sum(t.data.nbytes for name, t in self.file.tensors.items() if name.startswith(read))

    def _is_whole(self) -> bool:
        """ggml checks nothing before it reads memory."""
        tensors = self.file.tensors
        width = self.width
        ids = tensors[DRAFT_IDS]
        ffn = tensors["blk.0.ffn_up.weight"].dims[0]
        rows = prod(ids.dims)
        dims = {"output.weight": (rows, width), "output.bias": (rows,)}
        dims |= {f"state_norm.{kind}": (width,) for kind in ("weight", "bias")}
        sizes = (width, 2 * width), (ffn, 2 * width), (width, ffn)
        for head in range(self.count):
            dims |= {f"blk.{head}.{x}.weight": d for x, d in zip(_MATRICES, sizes, strict=True)}
        return (
            all(tensors[n].dims == d and tensors[n].type in WRITABLE for n, d in dims.items())
            and ids.type == GGMLQuantizationType.I64
            and ids.data.view("<u8").max() < tensors["token_embd.weight"].dims[0]
        )


class MedusaHeads:
    """Head k reads the target's last state and the k-th token since, and guesses the next."""

    def __init__(self, heads: MedusaFile, target: Model, threads: int) -> None:
        tensors = {name: in_memory(tensor) for name, tensor in heads.file.tensors.items()}
        self._table = tensors["token_embd.weight"]
        self._ids = tensors[DRAFT_IDS].data.view("<i8")
        if heads.width != (width := target.setting("embedding_length")):
            problem = f"it reads states of width {heads.width}; the target's is {width}"
            raise WrongTarget(target.name, heads.name, [problem])
        if self._table.dims[0] != target.vocab_size:
            raise WrongTarget(target.name, heads.name, ["it has another vocabulary"])
        self._gain, self._shift, self._bias = (
            tensors[name].floats()
            for name in ("state_norm.weight", "state_norm.bias", "output.bias")
        )
        gpu = roomiest() if heads.gpu_layers else None
        self._output = product(tensors["output.weight"], threads, gpu)
        self._heads = [
            [product(tensors[f"blk.{head}.{name}.weight"], threads, gpu) for name in _MATRICES]
            for head in range(heads.count)
        ]

    def logits(self, state: np.ndarray, token: int, ahead: int) -> np.ndarray:
        """`ahead` counts from 1. The last head stands in for any further one."""
        linear, up, down = self._heads[min(ahead, len(self._heads)) - 1]
        state = state / np.sqrt(np.square(state).mean()) * self._gain + self._shift
        row = self._table.rows([token if 0 <= token < self._table.dims[0] else 0]).floats()[0]
        inputs = np.concatenate([state, row])
        inner = up(inputs)
        hidden = linear(inputs) + down(inner * (1 + np.tanh(inner / 2)) / 2)  # SiLU
        logits = np.full(self._table.dims[0], -np.inf, np.float32)
        logits[self._ids] = self._output(hidden) + self._bias
        return logits
