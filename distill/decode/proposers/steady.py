"""On a GPU, every step is padded to one width, which is chosen over epochs of steps.

A change of width loses llama.cpp's graph and CUDA's, and the next two steps are slow. So they are
left out of what a width is judged by: its tokens for each second of the whole loop.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

from distill.decode.cost import COLD_STEPS, WIDTHS

USUAL_WIDTH = 4

_EPOCH = 32  # steps
_TRIAL = 12
_TRIAL_SHARE = 0.012  # of the time may be lost in trying other widths
_MEMORY = 128  # steps
_STALE = 4  # What was learnt before a width was left counts as so many steps.
_WORTH_A_CHANGE = 1.02
_WORTH_A_TRIAL = 1.05  # A wider step must promise so many more tokens.
_GOES_ON = 0.5  # At first, a guess is taken to have this chance.


@dataclass
class _Mean:
    value: float = 0.0
    weight: float = 0.0

    def add(self, value: float) -> None:
        self.weight = min(self.weight + 1, _MEMORY)
        self.value += (value - self.value) / self.weight

    def age(self) -> None:
        self.weight = min(self.weight, _STALE)


class Steady:
    """A width of 1 is plain decoding."""

    def __init__(self) -> None:
        self._seconds = {width: _Mean() for width in WIDTHS}  # of a step
        # All widths share the chance of one more token at each depth, so that one is not preferred
        # for having met easier text.
        self._goes_on = [_Mean(_GOES_ON, 1) for _ in range(WIDTHS[-1] - 1)]
        self._by_age = list(WIDTHS)  # The one that was used last comes last.
        self._best = self.width = USUAL_WIDTH
        self._rate = 0.0  # of the best, in tokens a second
        self._debt = 0.0  # seconds
        self._left = _TRIAL
        self._cold = COLD_STEPS
        self._returning = False  # from a trial, which then owes the cold steps too
        self._use(USUAL_WIDTH)

    @property
    def is_cold(self) -> bool:
        return self._cold > 0

    def cool(self) -> None:
        self._cold = COLD_STEPS

    def stepped(self, gains: Sequence[int], seconds: float) -> None:
        """`gains` has the tokens that each sequence got."""
        for gain in gains:
            for depth, chance in enumerate(self._goes_on[: min(gain, self.width - 1)], 1):
                chance.add(gain > depth)
        tokens = sum(gains) / len(gains)
        self._debt -= _TRIAL_SHARE * seconds
        if self._rate and (self.width != self._best or (self._cold and self._returning)):
            self._debt += seconds - tokens / self._rate
        if self._cold:
            self._cold -= 1
            return
        self._returning = False
        self._seconds[self.width].add(seconds)
        self._left -= 1
        if not self._left:
            self._choose()

    def _choose(self) -> None:
        rates = {
            width: self._tokens(width) / seconds.value
            for width, seconds in self._seconds.items()
            if seconds.value
        }
        kept = 1, self._best  # Plain decoding wins a tie, since it can't lose.
        self._best = max(rates, key=lambda w: rates[w] * (_WORTH_A_CHANGE if w in kept else 1))
        self._rate = rates[self._best]
        self._debt = max(self._debt, 0)
        rival = self._rival()
        self._left = _TRIAL if rival else _EPOCH
        if (width := rival or self._best) != self.width:
            self._use(width)

    def _rival(self) -> int | None:
        """Picks a width to try: one that never was, or once it is paid for, the longest unused."""
        best = self._best
        others = [width for width in self._by_age if width != best]
        enough = _WORTH_A_TRIAL * self._tokens(best)
        hopeful = [width for width in others if width < best or self._tokens(width) > enough]
        if untried := [width for width in hopeful if not self._seconds[width].value]:
            return untried[0]
        if self._debt or self.width != best:
            return None
        return (hopeful or others)[0]

    def _use(self, width: int) -> None:
        for stale in (self._seconds[width], *self._goes_on[self.width - 1 : width - 1]):
            stale.age()
        self._by_age.append(self._by_age.pop(self._by_age.index(width)))
        self.width = width
        self._cold = COLD_STEPS
        self._returning = True

    def _tokens(self, width: int) -> float:
        chances = (chance.value for chance in self._goes_on[: width - 1])
        return sum(accumulate(chances, mul, initial=1.0))


class Unchanging(Steady):
    """Keeps the usual width, whatever is timed."""

    def stepped(self, gains: Sequence[int], seconds: float) -> None:
        pass

    @property
    def is_cold(self) -> bool:
        return False
