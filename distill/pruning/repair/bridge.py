"""Repairs a depth cut at its gaps, and leaves the other layers' work alone.

Dropped layers did two things. They added to the stream, which the FFN before the gap is refitted
to do as well as it can. They also grew the stream, without which later layers write too loudly.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from distill.compute.block import Activations, Block, Tensors, load_block
from distill.compute.disk_tensors import DiskTensors
from distill.compute.fitting import Ridge
from distill.pruning.dropping import Dropped, gaps
from distill.pruning.students import Shortened
from distill.pruning.trace import Trace


@dataclass(frozen=True)
class Strength:
    growth: float  # The stream's growth over a gap is made up to this power.
    shrinkage: float  # This pulls the fit toward the inherited weights.


@torch.no_grad()
def bridged(
    trace: Trace, dropped: Dropped, strengths: list[Strength], scratch: Path
) -> list[Shortened]:
    """Gives a student for each strength. A gap before the first layer stays as it is."""
    changed = [DiskTensors(scratch) for _ in strengths]
    growths: list[dict[int, float]] = [{} for _ in strengths]
    for gap in (gap for gap in gaps(dropped) if gap.start):
        bridge = _Bridge(trace, gap)
        for strength, tensors, growth in zip(strengths, changed, growths, strict=True):
            factor = growth[gap.start - 1] = bridge.growth**strength.growth
            for name, tensor in bridge.fitted(factor, strength.shrinkage).items():
                tensors[f"{gap.start - 1}.{name}"] = tensor
    return [Shortened(trace.teacher, dropped, *own) for own in zip(changed, growths, strict=True)]


class _Bridge:
    def __init__(self, trace: Trace, gap: range) -> None:
        self._shape = shape = trace.teacher.shape
        layer = gap.start - 1
        self._tensors = load_block(trace.teacher, layer, trace.device)
        # The states on both sides of the gap are fitted apart, so that one fit serves any growth.
        self._fits: dict[str, Ridge] = {}
        block = trace.block(layer)
        ratios = []
        for chunk in trace.fitting:
            before, after = (trace.entering(side, chunk) for side in (gap.start, gap.stop))
            activations = block(trace.entering(layer, chunk), chunk.attend.at(layer))
            sides = torch.cat([after, before], 1)
            weights = chunk.weights / after.square().sum(1).clamp_min(1e-12)
            for name, inputs, tokens, share in self._writers(block, activations):
                if name not in self._fits:
                    self._fits[name] = Ridge(before.new_zeros(2 * shape.hidden, shape.ffn))
                self._fits[name].add(inputs, share * sides[tokens], weights[tokens])
                self._recent = inputs
            ratios.append(after.norm(dim=1) / before.norm(dim=1).clamp_min(1e-12))
        self.growth = float(torch.cat(ratios).median())

    def fitted(self, growth: float, shrinkage: float) -> Tensors:
        changes = {}
        for name, fit in self._fits.items():
            after, before = fit.solve(shrinkage).chunk(2)
            changes[name] = after / growth - before
        if not self._shape.post_norms:
            return {name: self._tensors[name] + change for name, change in changes.items()}
        # The norm after the FFN would undo a change of size, so its gain takes that.
        gain = self._tensors["down_norm.weight"]
        change = (
            changes["down.weight"] * (gain / (gain.square() + 1e-4 * gain.square().mean()))[:, None]
        )
        matrix = self._tensors["down.weight"] + change
        size = (self._recent @ matrix.T).square().mean(1).median().sqrt()
        return {"down.weight": matrix, "down_norm.weight": gain * size}

    def _writers(
        self, block: Block, activations: Activations
    ) -> Iterator[tuple[str, Tensor, Tensor | slice, Tensor | float]]:
        """Yields each matrix's name and inputs, their tokens, and its share of a token's error."""
        neurons = activations.neurons
        if routing := activations.routing:
            parts = neurons, routing.tokens, routing.shares[:, None]
            split = (part.split(routing.counts) for part in parts)
            for expert, (inputs, tokens, share) in enumerate(zip(*split, strict=True)):
                if len(tokens):
                    yield f"down_{expert}.weight", inputs, tokens, share
            return
        if self._shape.post_norms:
            energy = block.down(neurons).square().mean(1, keepdim=True)
            neurons = neurons * (energy + self._shape.norm_eps).rsqrt()
        yield "down.weight", neurons, slice(None), 1.0
