"""How hard to train, by how much of its skill the student starts with."""

from dataclasses import dataclass

from distill.train.loss import Loss, divergence, shortfall


@dataclass(frozen=True)
class Recipe:
    rate: float
    loss: Loss


ALIGN = Recipe(5e-4, divergence)
LIGHT_CUT = Recipe(2e-3, divergence)
DEEP_CUT = Recipe(8e-3, shortfall)
