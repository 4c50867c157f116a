"""A recipe says how hard to train."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

_FAR = 2.0  # This is in nats of held-out KL.
_WARM_UP_STEPS = 8
_NOISE = 0.5  # This is two deviations of a change in agreement, at one position.


@dataclass(frozen=True)
class Recipe:
    """The loss is KL, and the learning rate peaks at `rate`.

    With a `far_rate`, a student that starts far from its teacher gets that rate instead, and
    generalised cross-entropy.
    """

    rate: float
    far_rate: float = 0
    keeps_least_kl: bool = False  # A draft keeps the weights that agree most.
    needs_clear_gain: bool = False  # Training that gains only noise here loses on other text.

    def kept(self, curve: Sequence[Mapping[str, float]], positions: int) -> int:
        """Says which point's weights to keep. Each was scored on so many held-out `positions`."""
        if self.keeps_least_kl:
            merits = [(-point["kl"], point["agreement"]) for point in curve]
        else:
            merits = [(point["agreement"], -point["kl"]) for point in curve]
        best = merits.index(max(merits))
        gain = curve[best]["agreement"] - curve[0]["agreement"]
        return 0 if self.needs_clear_gain and gain < _NOISE / positions**0.5 else best

    def slowed(self, times: float) -> "Recipe":
        return replace(self, rate=self.rate / times, far_rate=self.far_rate / times)

    def is_far(self, first_kl: float) -> bool:
        return bool(self.far_rate) and first_kl > _FAR

    def rate_at(self, step: int, done: float, *, far: bool = False) -> float:
        peak = self.far_rate if far else self.rate
        return peak * min((step + 1) / _WARM_UP_STEPS, 1) * (1 - done)
