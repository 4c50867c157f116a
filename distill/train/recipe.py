"""How hard to train, by how far from the teacher the student starts."""

from dataclasses import dataclass

from distill.train.loss import Loss, divergence, shortfall

_FAR = 2.0  # nats of held-out KL
_WARM_UP_STEPS = 8


@dataclass(frozen=True)
class Recipe:
    loss: Loss
    rate: float

    def rate_at(self, step: int, done: float) -> float:
        return self.rate * min((step + 1) / _WARM_UP_STEPS, 1) * (1 - done)


def for_pruned(kl: float) -> Recipe:
    return Recipe(shortfall, 8e-3) if kl > _FAR else Recipe(divergence, 2e-3)


def for_pretrained(kl: float) -> Recipe:
    return Recipe(divergence, 2e-3)


def for_head(kl: float) -> Recipe:
    return Recipe(divergence, 1.5e-3)


def for_medusa(kl: float) -> Recipe:
    return Recipe(divergence, 1.5e-3)
