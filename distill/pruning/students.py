"""These students are made of the teacher's own tensors, which are read only when asked for."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np
from torch import Tensor

from distill.families.shape import Shape
from distill.llamacpp.layers.cutting import kept_layers
from distill.llamacpp.layers.experts import Kept
from distill.models.weights import Weights
from distill.pruning.choosing.selection import Selection, head_rows
from distill.pruning.dropping import Dropped


@dataclass(frozen=True, eq=False)
class Shortened:
    """This is the teacher without some layers. All layers here have the teacher's numbers."""

    teacher: Weights
    dropped: Dropped = frozenset()
    changed: Mapping[str, Tensor] = field(default_factory=dict)
    growth: Mapping[int, float] = field(default_factory=dict)  # of the stream, after these layers

    @property
    def kept(self) -> list[int]:
        return kept_layers(self.teacher.shape.layers, self.dropped)

    @property
    def shape(self) -> Shape:
        return with_kinds(self.teacher.shape, self.teacher.shape, self.kept)

    def read(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        own, divisor = self._source(name)
        if own not in self.changed:
            return self.teacher.read(own, rows) / np.float32(divisor)
        return _rows(self.changed[own].numpy(), rows) / np.float32(divisor)

    def original(self, name: str) -> str | None:
        """Names the teacher's tensor that this one is, if it is unchanged."""
        own, divisor = self._source(name)
        return own if divisor == 1 and own not in self.changed else None

    def _source(self, name: str) -> tuple[str, float]:
        """Norms ignore the stream's scale, so growing it is the same as writing less to it."""
        number, _, part = name.partition(".")
        if not number.isdecimal():
            return name, 1
        layer = self.kept[int(number)]
        writers = ("o_norm", "down_norm") if self.teacher.shape.post_norms else ("o.", "down")
        grown = prod(factor for after, factor in self.growth.items() if after < layer)
        return f"{layer}.{part}", grown if part.startswith(writers) else 1


@dataclass(frozen=True, eq=False)
class Sliced:
    """Each layer is some rows and columns of one of the teacher's."""

    teacher: Weights
    shape: Shape
    selections: list[Selection]
    channels: Tensor

    def read(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        number, _, part = name.partition(".")
        channels = self.channels.cpu().numpy()
        if not number.isdecimal():
            return self.teacher.read(name, None if "norm" in name else rows)[..., channels]
        selection = self.selections[int(number)]
        ((layer, heads),) = selection.heads.items()
        module, _, kind = part.partition(".")
        role, _, expert = module.partition("_")
        neurons = selection.neurons[layer]
        neurons = neurons[int(expert)] if expert.isdecimal() else neurons
        units = head_rows(heads, self.teacher.shape) | dict.fromkeys(("gate", "up"), neurons)
        units |= {"o": units["q"], "down": neurons}
        whole = self.teacher.read(f"{layer}.{part}")
        if module in ("q_norm", "k_norm"):
            return whole
        if "norm" in module or role == "router":
            return _rows(whole[..., channels], rows)
        places = [units[role].numpy(), channels][:: -1 if role in ("o", "down") else 1]
        return _rows(whole[np.ix_(*places)] if kind == "weight" else whole[places[0]], rows)


@dataclass(frozen=True, eq=False)
class Thinned:
    """This is the teacher with only these experts of each layer."""

    teacher: Weights
    kept: Kept

    @property
    def shape(self) -> Shape:
        return replace(self.teacher.shape, experts=len(self.kept[0]))

    def read(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        if expert := re.fullmatch(r"(\d+)\.(\w+)_(\d+)\.weight", name):
            layer, part, number = expert.groups()
            name = f"{layer}.{part}_{self.kept[int(layer)][int(number)]}.weight"
        elif router := re.fullmatch(r"(\d+)\.router\.weight", name):
            rows = _rows(np.array(self.kept[int(router[1])]), rows)
        return self.teacher.read(name, rows)


@dataclass(frozen=True, eq=False)
class Refitted:
    shape: Shape
    tensor: Callable[[str], Tensor]  # most wait on disk

    def read(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        return _rows(self.tensor(name).numpy(), rows)


def with_kinds(student: Shape, teacher: Shape, layers: list[int]) -> Shape:
    """Gives the student these layers of the teacher, each of its own kind if a file can say so."""
    kinds = tuple(map(teacher.is_global, layers))
    pattern = kinds if student.has_free_pattern else student.global_pattern
    return replace(student, layers=len(layers), global_pattern=pattern)


def _rows(whole: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
    return whole if rows is None else whole[rows]
