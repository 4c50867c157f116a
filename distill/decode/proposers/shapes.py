"""On a GPU, long copies from the context have a wide shape of their own, and other text has one.

Changing between them costs slow steps. So we change once staying has cost as much as that would.
"""

from collections.abc import Callable, Sequence

from distill.decode.cost import COLD_STEPS, WIDTHS
from distill.decode.proposers.steady import Learnt, Mean, Steady

_COPY_GOES_ON = 0.95
# However cheap a change seems, so many steps are lost first. Most repeats are short.
_STEPS_TO_ENTER, _STEPS_TO_LEAVE = 4, 1.5
_FIRST_SAVE = 64  # steps. Each later save waits twice as long.

Keep = Callable[[Learnt, Learnt | None], None]


class Shapes:
    """`keep` is told now and then what is known of the usual shape, and of that for copies."""

    def __init__(
        self,
        usual: Steady | None = None,
        copying: Steady | None = None,
        keep: Keep = lambda usual, copying: None,
    ) -> None:
        self.now = self._usual = usual or Steady()
        self._copying = copying
        self._keep = keep
        self._lost = 0.0  # seconds, by not having changed
        self._cold_extra = Mean()  # what a cold step takes beyond a warm one
        self._steps, self._next_save = 0, _FIRST_SAVE

    def stepped(self, gains: Sequence[int], seconds: float, is_copying: bool) -> None:
        """`is_copying` says that each sequence was in a long copy when the step began."""
        now, width = self.now, self.now.width
        if now.is_cold and now.step_seconds:
            self._cold_extra.add(max(seconds - now.step_seconds, 0))
        if now is self._usual or is_copying:
            now.stepped(gains, seconds)
        if now is self._usual:
            wide = self._copying.best if self._copying else WIDTHS[-1]
            waste = 1 - width / wide if is_copying and min(gains) >= width else 0
        else:
            waste = not is_copying
        self._lost = self._lost + waste * seconds if waste > 0 else 0
        least = (_STEPS_TO_ENTER if now is self._usual else _STEPS_TO_LEAVE) * seconds
        if self._lost > max(COLD_STEPS * self._cold_extra.value, least):
            self._change()
            if self.now.width != width:
                self.now.cool()
        self._steps += 1
        if self._steps == self._next_save:
            self._next_save *= 2
            self._keep(self._usual.learnt, self._copying.learnt if self._copying else None)

    def _change(self) -> None:
        if not self._copying:  # It need not time the narrow widths again.
            chances = [_COPY_GOES_ON] * (len(WIDTHS) - 1)
            self._copying = Steady(Learnt(WIDTHS[-1], self._usual.learnt.seconds, chances))
        self.now = self._copying if self.now is self._usual else self._usual
        self._lost = 0


class OneShape(Shapes):
    """Keeps the usual width, whatever is timed."""

    def stepped(self, gains: Sequence[int], seconds: float, is_copying: bool) -> None:
        pass
