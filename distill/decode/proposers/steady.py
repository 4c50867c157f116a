"""On a GPU, every step is padded to one width, which is chosen over epochs of steps.

A change of width loses llama.cpp's graph and CUDA's, and the next two steps are slow. So they are
left out of what a width is judged by: its tokens for each second of the whole loop.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import Annotated

import numpy as np
from pydantic import Field

from distill.decode.cost import COLD_STEPS, WIDTHS

USUAL_WIDTH = 4

_EPOCH = 32  # steps
_TRIAL, _SHORTEST_TRIAL = 12, 4
_TRIAL_SHARE = 0.012  # of the time may be lost in trying other widths
_FAR_BEHIND = 0.85
_FREE_TRIALS = 5  # So many widths are timed at the start, whatever that costs.
_MEMORY = 128  # steps
_STALE = 4  # What was learnt before a width was left counts as so many steps.
_WORTH_A_CHANGE = 1.02
_WORTH_A_TRIAL = 1.05  # Another width must be able to give so much more.
_GOES_ON = 0.5  # At first, a guess is taken to have this chance.
_ROW = 0.03  # One more row is taken to add this share to a step, beyond the widest that was timed.

_COUNT = len(WIDTHS)
_Seconds = Annotated[float, Field(ge=0)]
_Chance = Annotated[float, Field(ge=0, le=1)]


@dataclass
class Mean:
    value: float = 0.0
    weight: float = 0.0

    def add(self, value: float) -> None:
        self.weight = min(self.weight + 1, _MEMORY)
        self.value += (value - self.value) / self.weight

    def age(self) -> None:
        self.weight = min(self.weight, _STALE)


@dataclass(frozen=True)
class Learnt:
    """The bounds are checked when it is read from a file."""

    best: Annotated[int, Field(ge=1, le=_COUNT)]
    # A step's time at each width, or zero where none was timed.
    seconds: Annotated[list[_Seconds], Field(min_length=_COUNT, max_length=_COUNT)]
    # The chance of one more token, at each depth.
    goes_on: Annotated[list[_Chance], Field(min_length=_COUNT - 1, max_length=_COUNT - 1)]


class Steady:
    """A width of 1 is plain decoding. None over `widest` is tried."""

    def __init__(self, start: Learnt | None = None, widest: int = WIDTHS[-1]) -> None:
        self._widest = widest
        start = start or Learnt(USUAL_WIDTH, [0.0] * len(WIDTHS), [_GOES_ON] * (len(WIDTHS) - 1))
        self._seconds = {w: Mean(s) for w, s in zip(WIDTHS, start.seconds, strict=True)}
        # All widths share the chance of one more token at each depth, so that one is not preferred
        # for having met easier text.
        self._goes_on = [Mean(chance, 1) for chance in start.goes_on]
        self._deepest = max(*self._timed, start.best, 2)  # of the widths that have run
        self._by_age = list(WIDTHS)  # The one that was used last comes last.
        self.best = self.width = start.best
        self._rate = 0.0  # of the best, in tokens a second
        self._debt = 0.0  # seconds
        self._left = _EPOCH if self._timed else _TRIAL
        self._cold = COLD_STEPS
        self._returning = False  # from a trial, which then owes the cold steps too
        self._use(start.best)

    @property
    def is_cold(self) -> bool:
        return self._cold > 0

    @property
    def step_seconds(self) -> float:
        """Gives zero until this width has been timed."""
        return self._seconds[self.width].value

    @property
    def learnt(self) -> Learnt:
        seconds, chances = self._seconds.values(), self._goes_on
        return Learnt(self.best, [s.value for s in seconds], [c.value for c in chances])

    def cool(self) -> None:
        self._cold = COLD_STEPS

    def stepped(self, gains: Sequence[int], seconds: float) -> None:
        """`gains` has the tokens that each sequence got."""
        for gain in gains:
            for depth, chance in enumerate(self._goes_on[: min(gain, self.width - 1)], 1):
                chance.add(gain > depth)
        tokens = sum(gains) / len(gains)
        self._debt -= _TRIAL_SHARE * seconds
        if self._rate and (self.width != self.best or (self._cold and self._returning)):
            self._debt += seconds - tokens / self._rate
        if self._cold:
            self._cold -= 1
            return
        self._returning = False
        self._seconds[self.width].add(seconds)
        self._left -= 1
        if not self._left or self._has_lost():
            self._choose()

    def _has_lost(self) -> bool:
        """A trial that is far behind ends early."""
        is_timed = self.width != self.best and self._left <= _TRIAL - _SHORTEST_TRIAL
        return is_timed and self._tokens(self.width) / self.step_seconds < _FAR_BEHIND * self._rate

    @property
    def _timed(self) -> dict[int, float]:
        return {width: mean.value for width, mean in self._seconds.items() if mean.value}

    def _choose(self) -> None:
        rates = {width: self._tokens(width) / seconds for width, seconds in self._timed.items()}
        kept = 1, self.best  # Plain decoding wins a tie, since it can't lose.
        self.best = max(rates, key=lambda w: rates[w] * (_WORTH_A_CHANGE if w in kept else 1))
        self._rate = rates[self.best]
        self._debt = max(self._debt, 0)
        rival = self._rival()
        self._left = _TRIAL if rival else _EPOCH
        if rival:  # A trial that happens to lose nothing must not bring on the next at once.
            self._debt += self._seconds[self.best].value / 2
        if (width := rival or self.best) != self.width:
            self._use(width)

    def _rival(self) -> int | None:
        """Picks a width to try: the likeliest that never was, or else the longest unused."""
        timed, best = self._timed, self.best
        if 1 not in timed:
            return 1
        is_paid = not self._debt and self.width == best
        if width := self._untried():
            is_free = len(timed) < _FREE_TRIALS and self._likely_rate(width) > self._rate
            if is_paid or is_free:
                return width
        if not is_paid:
            return None
        below = max((width for width in timed if width < best), default=1)
        above = min((width for width in timed if width > best), default=best)
        return next((w for w in self._by_age if w in (1, below, above) and w != best), None)

    def _untried(self) -> int | None:
        """A card may change kernel at any width, so one can cost as little as a timed one below.

        Between two timed widths, halving the gap finds such a change soonest.
        """
        timed = self._timed
        below = {
            w: max(t for t in timed if t < w) for w in WIDTHS[: self._widest] if w not in timed
        }
        enough = _WORTH_A_TRIAL * self._rate
        if not (hopeful := [w for w, t in below.items() if self._tokens(w) / timed[t] > enough]):
            return None
        likeliest = max(hopeful, key=self._likely_rate)
        gap = [width for width in hopeful if below[width] == below[likeliest]]
        return likeliest if likeliest > max(timed) else gap[len(gap) // 2]

    def _likely_rate(self, width: int) -> float:
        timed = self._timed
        seconds = np.interp(width, list(timed), list(timed.values()))
        return self._tokens(width) / seconds / (1 + _ROW * max(width - max(timed), 0))

    def _use(self, width: int) -> None:
        for stale in (self._seconds[width], *self._goes_on[self.width - 1 : width - 1]):
            stale.age()
        chances = self._chances
        for depth in range(self._deepest - 1, width - 1):
            self._goes_on[depth].value = chances[depth]
        self._deepest = max(self._deepest, width)
        self._by_age.append(self._by_age.pop(self._by_age.index(width)))
        self.width = width
        self._cold = COLD_STEPS
        self._returning = True

    @property
    def _chances(self) -> list[float]:
        """A depth that no step has reached is taken to be like those that one has."""
        seen = self._goes_on[: self._deepest - 1]
        usual = sum(c.value * c.weight for c in seen) / sum(c.weight for c in seen)
        return [chance.value for chance in seen] + [usual] * (len(self._goes_on) - len(seen))

    def _tokens(self, width: int) -> float:
        return sum(accumulate(self._chances[: width - 1], mul, initial=1.0))
