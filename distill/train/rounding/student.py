"""Rounding fits a student's grids, and chooses each matrix's type."""

from dataclasses import dataclass
from math import inf

import torch

from distill.compute.block import LazyTensors
from distill.formats.quant import Q4_0, Q8_0, QUANTS, Quant
from distill.formats.run import Rounding
from distill.formats.samples import Sample, first_tokens
from distill.models.weights import Weights
from distill.train.rounding.blocks import Grids, round_blocks
from distill.train.rounding.harm import harms
from distill.train.rounding.network import Network, divergence, on_grids
from distill.util.progress import progress
from distill.util.units import show_count

_TYPES = {4: Q4_0, 5: QUANTS["Q5_0"], 8: Q8_0}
_PROBED = 1 / 3  # as many tokens as the grids are fitted on
_CHECKED = 1000  # tokens


@dataclass(frozen=True)
class RoundingConfig:
    fitted_tokens: int
    price: float  # A byte of weights is worth this much KL. Infinity keeps everything at 4 bits.
    first_layer: int  # Those before it are left alone.
    device: torch.device
    seed: int


def round_student(
    student: Weights,
    samples: list[Sample],
    held_out: list[Sample],
    config: RoundingConfig,
) -> tuple[Network, dict[str, Quant], Rounding]:
    """Gives the student with its matrices on the grids of these types, and how that went."""
    shape = student.shape
    whole = Network(shape, dict(LazyTensors(student, shape.tensors(), config.device)))
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(config.seed))
    samples = [samples[number] for number in order.tolist()]
    grids: Grids = {4: {}} if config.price == inf else {4: {}, 5: {}}
    with progress("round") as advance:
        fitted = first_tokens(samples, config.fitted_tokens)
        for done in round_blocks(whole, fitted, grids, config.first_layer):
            advance(0.8 * done, "fitting the grids")
        bits = dict.fromkeys(grids[4], 4)
        if config.price < inf:
            advance(0.8, "choosing each type")
            probed = first_tokens(samples[::-1], round(_PROBED * config.fitted_tokens))
            for name, harm in harms(whole, grids[4], probed, config.seed).items():
                bits[name] = cheapest(harm, whole.tensors[name].numel(), config.price)
        advance(1, f"{show_count(sum(map(len, fitted)))} tokens")
    chosen = {name: grids[own][name] for name, own in bits.items() if own in grids}
    network = on_grids(whole, chosen)
    result = Rounding(kl=divergence(whole, network, first_tokens(held_out, _CHECKED)))
    return network, {name: _TYPES[own] for name, own in bits.items()}, result


def cheapest(harm: float, weights: int, price: float) -> int:
    """Takes a matrix's KL at 4 bits. Each further bit leaves a quarter of it."""
    costs = {
        bits: harm / 4 ** (bits - 4) + price * weights * quant.bytes_per_weight
        for bits, quant in _TYPES.items()
    }
    return min(costs, key=costs.__getitem__)
