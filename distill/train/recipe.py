"""A recipe says how hard to train, and which weights to keep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from distill.formats.run import TrainSettings

Point = Mapping[str, float]

_FAR = 2.0  # This is in nats of held-out KL.
_WARM_UP_STEPS = 8
# This is a deviation of a change in each figure, at one position.
_NOISE = {"audition_tokens_per_step": 1.0, "tokens_per_step": 1.0, "agreement": 0.25}


@dataclass(frozen=True)
class Recipe:
    """The loss is KL, and the learning rate peaks at `rate`.

    With a `far_rate`, a student that starts far from its teacher gets that rate instead, and
    generalised cross-entropy. The user's `settings` come before all of this.
    """

    rate: float
    far_rate: float = 0
    keeps_least_kl: bool = False  # A draft keeps the weights that give the most tokens a step.
    needs_clear_gain: bool = False  # Training that gains only noise here loses on other text.
    settings: TrainSettings = field(default_factory=TrainSettings, hash=False)
    halvings: int = 0  # of the rate, after earlier failures

    def loss_and_rate(self, first_kl: float) -> TrainSettings:
        loss = self.settings.loss or ("gce" if self.far_rate and first_kl > _FAR else "kl")
        rate = self.settings.learning_rate or (loss == "gce" and self.far_rate) or self.rate
        return TrainSettings(loss=loss, learning_rate=rate / 2**self.halvings)

    def kept(self, curve: Sequence[Point], positions: int) -> int:
        """Says which point's weights to keep. The held-out text has so many `positions`.

        Only the best weights so far are at hand, so each point meets the best before it.
        """
        best = 0
        for number, point in enumerate(curve):
            if self.keeps_least_kl:
                best = number if point["kl"] < curve[best]["kl"] else best
            elif self._is_better(point, curve[best], curve[: number + 1], positions):
                best = number
        return best

    def _is_better(self, point: Point, best: Point, curve: Sequence[Point], positions: int) -> bool:
        """The audition judges. It is short, so the held-out text settles what it can't tell."""
        figures = [name for name in _NOISE if all(name in own for own in curve)]
        judge = figures[0]
        is_audition = judge.startswith("audition")
        noise = _NOISE[judge] / (point["audition_tokens"] if is_audition else positions) ** 0.5
        if self.needs_clear_gain and point[judge] - curve[0][judge] < 2 * noise:
            return False
        if is_audition and point[judge] > best[judge] + noise:
            return True
        if is_audition and point[judge] < max(own[judge] for own in curve) - noise:
            return False
        held_out = figures[is_audition]
        return (point[held_out], -point["kl"]) > (best[held_out], -best["kl"])


def rate_at(peak: float, step: int, done: float) -> float:
    """It warms up, and then falls to zero as the share that is `done` rises to 1."""
    return peak * min((step + 1) / _WARM_UP_STEPS, 1) * (1 - done)
