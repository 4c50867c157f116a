"""Says how much a stage may spend."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

MOST_PASSES = 8  # A student that sees its text more often only learns it by heart.

_LEAST_MEASURING = 85  # seconds
_MEASURING_STEPS = 4000
_MORE_STEPS = 7000


def measuring_seconds(budget: float, step: float, *, is_slow: bool = False) -> float:
    """Reserves time for export and eval. A slower `step` needs more, to fit enough prompts in."""
    steps = _MORE_STEPS if is_slow else _MEASURING_STEPS
    return max(0.08 * budget, min(0.2 * budget, max(_LEAST_MEASURING, steps * step)))


@dataclass
class Allowance:
    """Allows `tokens` if they are given, which makes a stage repeatable, or else `seconds`."""

    seconds: float = 0
    tokens: int | None = None
    saved: Callable[[], None] = lambda: None  # called when work so far is safely on disk
    most_tokens: int | None = None  # These end it before its seconds do.
    began: float = field(default_factory=time.monotonic)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.began

    def used(self, tokens: int, already: float = 0, elapsed: float | None = None) -> float:
        """Gives the share used. A resumed stage spreads its seconds over what `already` leaves."""
        if self.tokens is not None:
            return tokens / max(self.tokens, 1)
        elapsed = self.elapsed if elapsed is None else elapsed
        by_time = already + (1 - already) * elapsed / max(self.seconds, 1e-3)
        return max(by_time, tokens / self.most_tokens) if self.most_tokens else by_time
