"""A recipe says how hard to train."""

from dataclasses import dataclass

_FAR = 2.0  # This is in nats of held-out KL.
_WARM_UP_STEPS = 8


@dataclass(frozen=True)
class Recipe:
    """The loss is KL, and the learning rate peaks at `rate`.

    With a `far_rate`, a student that starts far from its teacher gets that rate instead, and
    generalised cross-entropy.
    """

    rate: float
    far_rate: float = 0
    keeps_least_kl: bool = False  # A draft keeps the weights that agree most.

    def merit(self, agreement: float, kl: float) -> tuple[float, float]:
        return (-kl, agreement) if self.keeps_least_kl else (agreement, -kl)

    def is_far(self, first_kl: float) -> bool:
        return bool(self.far_rate) and first_kl > _FAR

    def rate_at(self, step: int, done: float, *, far: bool = False) -> float:
        peak = self.far_rate if far else self.rate
        return peak * min((step + 1) / _WARM_UP_STEPS, 1) * (1 - done)
