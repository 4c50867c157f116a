"""Rounds a student's blocks one after another, against the inputs that they really get."""

from collections.abc import Iterator

import torch
from torch import Tensor

from distill.compute.block import Activations, Tensors, ffn_input, normalise
from distill.families.shape import Shape
from distill.formats.samples import Sample
from distill.train.rounding.grid import Grid, rounded
from distill.train.rounding.network import Network
from distill.train.stream import grouped

_CHUNK = 1024  # tokens
_LOUDEST = 4  # A token counts for at most so many median ones, or the first would drown the rest.
_QUIETEST = 1e-3  # of the median channel

Grids = dict[int, dict[str, Grid]]  # by bits and by tensor


@torch.no_grad()
def round_blocks(
    network: Network, samples: list[Sample], grids: Grids, first: int = 0
) -> Iterator[float]:
    """Fills `grids` from the layer `first` on, and yields the share that is done.

    The network's channels are rescaled in place, which leaves its outputs as they were.
    """
    shape = network.shape
    chunks = [network.embedded(group) for group in grouped(samples, _CHUNK)]
    for layer in range(shape.layers):
        block = network.block(layer)
        grams: dict[str, Tensor] = {}
        for number, (x, attention) in enumerate(chunks):
            made = block(x, attention.at(layer))
            for name, inputs in _inputs(shape, block.norms, x, made).items():
                grams[name] = _gram(inputs) + grams.get(name, 0)
            chunks[number] = made.output, attention
        own = {name: network.tensors[f"{layer}.{name}"] for name in shape.block_tensors()}
        readers = _readers(shape) if layer >= first else {}
        for source, names in readers.items():
            if f"{source}.weight" in own:
                _even_out(own, source, names, grams[source])
        for source, names in readers.items():
            parts = [own[f"{name}.weight"].cpu() for name in names]
            for bits, found in grids.items():
                grid = rounded(torch.cat(parts), grams[source].cpu(), bits)
                rows = list(map(len, parts))
                split = (x.to(network.head.device).split(rows) for x in (grid.codes, grid.steps))
                for name, codes, steps in zip(names, *split, strict=True):
                    found[f"{layer}.{name}.weight"] = Grid(codes, steps)
        yield (layer + 1) / shape.layers


def _readers(shape: Shape) -> dict[str, list[str]]:
    """Lists the matrices that read each input. An input is named for what scales it, if any."""
    readers = {"attn_norm": ["q", "k", "v"], "heads": ["o"], _neurons(shape): ["down"]}
    readers.setdefault(shape.ffn_norm, []).extend(["gate", "up"] if shape.gated else ["up"])
    return readers


def _neurons(shape: Shape) -> str:
    return "up" if shape.gated else "neurons"


def _inputs(shape: Shape, norms: Tensors, x: Tensor, made: Activations) -> Tensors:
    return {
        "attn_norm": normalise(x, shape, norms, "attn_norm"),
        "heads": made.heads,
        shape.ffn_norm: normalise(ffn_input(shape, x, made.attended), shape, norms, shape.ffn_norm),
        _neurons(shape): made.neurons,
    }


def _gram(inputs: Tensor) -> Tensor:
    energy = inputs.square().sum(1, keepdim=True)
    inputs = inputs * (_LOUDEST * energy.median() / energy).nan_to_num(1).clamp_max(1).sqrt()
    return inputs.T @ inputs


def _even_out(tensors: Tensors, source: str, readers: list[str], gram: Tensor) -> None:
    """Gives loud channels larger weights, and so finer steps, as in AWQ (arXiv 2306.00978)."""
    matrices = [tensors[f"{name}.weight"] for name in readers]
    gains = (_relative(gram.diagonal()) / _relative(torch.cat(matrices).square().mean(0))) ** 0.25
    for matrix in matrices:
        matrix *= gains
    for kind in ("weight", "bias"):
        if (scaled := tensors.get(f"{source}.{kind}")) is not None:
            scaled /= gains[:, None] if scaled.dim() > 1 else gains
    gram /= gains * gains[:, None]


def _relative(energy: Tensor) -> Tensor:
    return (energy / energy.median()).nan_to_num(1, posinf=1).clamp_min(_QUIETEST)
