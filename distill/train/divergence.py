"""Tells a loss that has diverged from one that is only noisy."""

import math
from collections.abc import Sequence

from distill.util.errors import DistillError

RECENT = 64  # steps

_IN_A_ROW = 5  # steps
_MARGIN = 1.0  # nats, or half of the level if that is more


class Diverged(DistillError):
    """At `step` 0 the weights that training was given are to blame, and no rate would help."""

    def __init__(self, step: int, cause: str, way_out: str = "") -> None:
        way_out = way_out if step else "Check the models' weights, or try another --device."
        super().__init__(f"training failed: {cause} at step {step}. {way_out}".strip())
        self.step = step
        self.cause = cause

    def with_way_out(self, way_out: str) -> "Diverged":
        return Diverged(self.step, self.cause, way_out)


class Watch:
    """The level is that of the last checkpoint, so that a slow rise can't take the level with it.

    Batches differ much, so it is the worst of the `recent` steps' losses, or the `held_out` KL.
    """

    def __init__(self, recent: Sequence[float], held_out: float) -> None:
        self._level = max([*recent, held_out])
        self._has_steps = len(recent) > 0
        self._above = 0

    def see(self, step: int, loss: float, gradient_norm: float) -> None:
        """The loss is that of the weights after so many steps."""
        if not math.isfinite(loss):
            raise Diverged(step, "the loss is not finite")
        if not math.isfinite(gradient_norm):
            raise Diverged(step, "the gradient is not finite")
        if not self._has_steps:  # The first loss is from before any update.
            self._level, self._has_steps = max(self._level, loss), True
        self._above = self._above + 1 if _is_far_above(loss, self._level) else 0
        if self._above >= _IN_A_ROW:
            raise Diverged(step, f"the loss has risen from {self._level:.3g} to {loss:.3g}")


def require_sound(step: int, kl: float, first_kl: float) -> None:
    """No checkpoint may hold weights that are far worse on held-out text than the start."""
    if not math.isfinite(kl):
        raise Diverged(step, "the loss is not finite")
    if _is_far_above(kl, first_kl):
        raise Diverged(step, f"the held-out loss has risen from {first_kl:.3g} to {kl:.3g}")


def _is_far_above(loss: float, level: float) -> bool:
    return loss > level + max(_MARGIN, level / 2)
