"""A `Family` describes an architecture: its config, its tensors' names and its capabilities."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from distill.families.shape import Shape
from distill.formats.gguf_file import Dims, GGUFFile
from distill.util.errors import DistillError

Config = dict[str, Any]

# transformers' names for GELU. They differ by less than llama.cpp's 16-bit table of it does.
GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")


@dataclass(frozen=True)
class Stored:
    """A file's tensor holds our `parts` stacked, with their rows in `order`, perhaps transposed.

    Our values are the file's plus `shift`, times `scale`.
    """

    name: str
    parts: tuple[str, ...]
    order: np.ndarray | None = None
    transposed: bool = False
    experts: int = 0  # The file splits the rows among so many, in a third dimension.
    scale: float = 1
    shift: float = 0
    bare: bool = False  # Its name does not end in `.weight`.

    def pack(self, read: Callable[[str], np.ndarray]) -> np.ndarray:
        parts = [read(part) for part in self.parts]
        rows = np.concatenate(parts) if len(parts) > 1 else parts[0]
        rows = rows if self.order is None else rows[self.order]
        if (self.scale, self.shift) != (1, 0):
            rows = rows / np.float32(self.scale) - np.float32(self.shift)
        if self.experts:
            rows = rows.reshape(self.experts, -1, rows.shape[1])
        return np.ascontiguousarray(rows.T if self.transposed else rows)

    def unscaled(self, values: np.ndarray) -> np.ndarray:
        """Turns the file's values into ours, in place."""
        if (self.scale, self.shift) != (1, 0):
            values += self.shift
            values *= self.scale
        return values

    def stays_f32(self, dims: dict[str, Dims]) -> bool:
        """Says whether a GGUF keeps it in float32, whatever its quantisation."""
        sensitive = self.parts[0].endswith(("positions.weight", "router.weight"))
        return sensitive or (self.bare and bool(self.experts)) or len(dims[self.parts[0]]) == 1

    def rows_of(self, part: str, dims: dict[str, Dims]) -> np.ndarray:
        """Says where a part's rows are kept. In a transposed tensor, these are columns."""
        start = sum(dims[earlier][0] for earlier in self.parts[: self.parts.index(part)])
        rows = np.arange(start, start + dims[part][0])
        return rows if self.order is None else np.argsort(self.order)[rows]

    def dims(self, dims: dict[str, Dims]) -> Dims:
        stacked = (sum(dims[part][0] for part in self.parts), *dims[self.parts[0]][1:])
        if self.experts:
            return self.experts, stacked[0] // self.experts, stacked[1]
        return stacked[::-1] if self.transposed else stacked


def require_activation(name: str, *known: str) -> None:
    if name not in known:
        raise DistillError(f"llama.cpp can't run its activation, {name}. Use another model.")


def module(
    name: str, *parts: str, order: np.ndarray | None = None, transposed: bool = False
) -> Stored:
    """Names a weight, and its bias if there is one. `{}` in the name stands for the layer."""
    return Stored(name, parts, order, transposed)


def stacked_experts(name: str, shape: Shape, *parts: str) -> Stored:
    """Names a tensor that holds these parts of one expert after another."""
    every = (f"{part}_{expert}" for expert in range(shape.experts) for part in parts)
    return Stored(name, tuple(every), experts=shape.experts)


def scaled(modules: list[Stored], **scales: float) -> list[Stored]:
    """Gives a scale to the modules that hold these parts, in any expert."""

    def scale(part: str) -> float:
        return scales.get(re.sub(r"_\d+$", "", part), 1)

    return [replace(stored, scale=scale(stored.parts[0])) for stored in modules]


@dataclass(frozen=True)
class Capabilities:
    """These say what can be done with an architecture's GGUF. A wrong one aborts llama.cpp."""

    loads: bool = True  # llama.cpp can load and quantise it.
    trimmable: bool = False  # It treats vectors as it does tokens, and its head has no bias.
    shareable: bool = False  # Every optional tensor has a neutral value, so `self` needs no copy.


@dataclass(frozen=True)
class Family:
    name: str  # also llama.cpp's name for the architecture
    model_types: tuple[str, ...]  # transformers' names
    read_config: Callable[[Config], Shape]
    write_config: Callable[[Shape], Config]
    hf_modules: Callable[[Shape], list[Stored]]
    gguf_modules: Callable[[Shape], list[Stored]]
    capabilities: Capabilities
    traits: Config = field(default_factory=dict)  # Shape fields that the architecture fixes
    free_heads: bool = False  # whether heads x head size may differ from the width
    # These map between further fields of a Shape and GGUF keys, without the architecture's prefix.
    read_keys: Callable[[Config], Config] = lambda keys: {}
    write_keys: Callable[[Shape], Config] = lambda shape: {}
    read_head: Callable[[Shape, GGUFFile], Shape] = lambda block, file: block  # adds a head's own

    def hf_tensors(self, shape: Shape) -> list[Stored]:
        return list(_tensors(self.hf_modules(shape), shape))

    def gguf_tensors(self, shape: Shape) -> list[Stored]:
        return list(_tensors(self.gguf_modules(shape), shape))


def _tensors(modules: list[Stored], shape: Shape) -> Iterator[Stored]:
    present = shape.tensors()
    for layer in (None, *range(shape.layers)):
        prefix = "" if layer is None else f"{layer}."
        for stored in modules:
            for kind in ("weight", "bias"):
                parts = tuple(f"{prefix}{part}.{kind}" for part in stored.parts)
                if parts[0] in present:
                    name = stored.name.format(layer) + ("" if stored.bare else f".{kind}")
                    yield replace(stored, name=name, parts=parts)


GGUF_COMMON = [
    module("token_embd", "embed"),
    module("position_embd", "positions"),
    module("output_norm", "norm"),
    module("output", "head"),
    module("blk.{}.attn_output", "o"),
    module("blk.{}.ffn_gate", "gate"),
    module("blk.{}.ffn_up", "up"),
    module("blk.{}.ffn_down", "down"),
]
GGUF_NORMS = [module("blk.{}.attn_norm", "attn_norm"), module("blk.{}.ffn_norm", "ffn_norm")]


def gguf_experts(shape: Shape) -> list[Stored]:
    if not shape.experts:
        return []
    stacks = (stacked_experts(f"blk.{{}}.ffn_{x}_exps", shape, x) for x in ("gate", "up", "down"))
    return [module("blk.{}.ffn_gate_inp", "router"), *stacks]
