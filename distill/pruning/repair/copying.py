"""Grafts the copying circuit onto a student, whatever its norms and its positions.

Teachers copy from their context with heads that depend on most of their layers, so a deep cut loses
the skill, and a short training run can't bring it back. `circuit.py` writes it down instead. The
result is an ordinary model, and training goes on to tune it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from distill.compute.block import Tensors
from distill.families.shape import Shape
from distill.formats.samples import Sample
from distill.pruning.repair import circuit, inner_norms
from distill.pruning.shapes import CHANNELS, CODE_BITS, reserved_kv_heads

_HEAD_NORMS = ("q_norm.weight", "k_norm.weight")
_EARLY = 128  # of a sample's written tokens stand for a short answer
_ANCHOR_HARM = 4  # An anchor in an answer costs as much as so many tokens with none before them.


def anchor_token(samples: list[Sample]) -> int:
    """Finds a token for attention to rest on: one that comes early, and is seldom written.

    It can't be copied. So it is one of the chat template's, or failing that a common small word.
    """
    vocab = 1 + max(int(sample["token"].max()) for sample in samples)
    merit, uses = np.zeros(vocab), np.zeros(vocab)
    for sample in samples:
        rows = np.flatnonzero(sample["role"][:-1])[:_EARLY]
        # The first token's state is too loud to serve.
        tokens, first = np.unique(sample["token"][1:], return_index=True)
        merit[tokens] += len(rows) - rows.searchsorted(first + 1)
        np.subtract.at(merit, sample["token"][rows + 1], _ANCHOR_HARM)
        np.add.at(uses, sample["token"], 1)
    return int(np.lexsort((uses, merit))[-1])


def output_channels(shape: Shape) -> list[int]:
    return [shape.hidden - CODE_BITS, shape.hidden]


def host_shape(shape: Shape, second_layer_inputs: Iterable[Tensor]) -> Shape:
    """Gives the part of the student that is left to the teacher's weights.

    A large epsilon turns the first norms into constants, which keeps every signature the same size.
    """
    energy = float(torch.cat([x.square().sum(1) for x in second_layer_inputs]).median())
    width = shape.hidden - CHANNELS
    return replace(shape, hidden=width, norm_eps=4 * energy / width)


@dataclass(frozen=True)
class Host:
    """With LayerNorm, its stream must sum to zero, or the mean would leak into the circuit."""

    tensors: Mapping[str, Tensor]
    eps: float
    divisors: list[float]  # of each layer's first norm, and then of the final norm
    inner_sizes: Mapping[str, Tensor]  # of what the norms inside blocks read, by matrix


class Grafted:
    def __init__(self, host: Host, shape: Shape, anchor: int, seed: int) -> None:
        self._host = host
        self._width = shape.hidden - CHANNELS
        self._diluted = (self._width / shape.hidden) ** 0.5  # Norms now average more channels.
        self.shape = replace(shape, norm_eps=host.eps * self._diluted**2)
        self._bits = circuit.token_bits(shape.vocab, anchor, seed)
        self._anchor = anchor
        self._unit = float(host.tensors["embed.weight"].std())  # Quantising then treats all alike.
        self._block = lru_cache(1)(self._made_block)

    def tensor(self, name: str) -> Tensor:
        layer, _, part = name.partition(".")
        return self._block(int(layer))[part] if layer.isdecimal() else self._outer(name)

    def _outer(self, name: str) -> Tensor:
        whole = self._padded(name, self.shape.outer_tensors()[name])
        own = whole[..., self._width :]
        if name in ("embed.weight", "head.weight"):
            own[:] = self._unit * self._bits
        elif name == "positions.weight":
            own[:] = self._unit * circuit.position_waves(len(own))
        elif name == "norm.weight":
            match = circuit.CODE_GROWTH * self._unit**2 * CODE_BITS
            own[circuit.CODE] = self._host.divisors[-1] * self._diluted / match
        return whole

    def _made_block(self, layer: int) -> Tensors:
        dims = self.shape.block_tensors()
        block = {name: self._padded(f"{layer}.{name}", dims[name]) for name in dims}
        eps = self.shape.norm_eps
        loudest = {"q": circuit.LOUDEST_KEY, "k": circuit.LOUDEST_KEY}
        loudest["o"] = circuit.LOUDEST_OUTPUT * self._unit
        quiet = []
        for name in inner_norms.normed_matrices(self.shape):
            size = torch.ones(dims[f"{name}.weight"][0])
            known = self._host.inner_sizes[f"{layer}.{name}"]
            size[: len(known)] = known * (self._diluted if name in ("o", "down") else 1)
            if layer < len(circuit.LAYERS) and name in loudest:
                inner_norms.fold_norm(block, name, size)
                quiet.append(name)
            else:
                inner_norms.make_loud(block, name, size, eps)
        if layer < len(circuit.LAYERS):
            self._wire(block, layer)
        for name in quiet:
            inner_norms.make_quiet(block, name, loudest[name], eps)
        return block

    def _wire(self, block: Tensors, layer: int) -> None:
        shape, width = self.shape, self._width
        divisor = self._host.divisors[1] * self._diluted if layer else shape.norm_eps**0.5
        block["attn_norm.weight"][width:] = divisor / self._unit
        first = shape.heads - reserved_kv_heads(shape) * shape.group
        size = shape.head_size
        heads = circuit.LAYERS[layer](shape, self._bits[self._anchor])
        for head, (q, k, v, o) in enumerate(heads, first):
            own, shared = (slice(i * size, (i + 1) * size) for i in (head, head // shape.group))
            block["q.weight"][own, width:] = q
            block["k.weight"][shared, width:] = k
            block["v.weight"][shared, width:] = v
            block["o.weight"][width:, own] = o * self._unit

    def _padded(self, name: str, dims: tuple[int, ...]) -> Tensor:
        whole = torch.zeros(dims)
        if (part := self._host.tensors.get(name)) is not None:
            is_gain = name.endswith("norm.weight") and not name.endswith(_HEAD_NORMS)
            whole[tuple(map(slice, part.shape))] = part * self._diluted if is_gain else part
        return whole
