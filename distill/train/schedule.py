"""Says how much of training is done, in a way that all workers agree on without asking."""

from distill.compute import distributed
from distill.util.budget import Allowance

_LONGEST_LEG = 16  # steps


class Schedule:
    """The first worker's clock is read at the end of each leg, and extrapolated within the next.

    Training has got to so many `tokens`, and so much is `done`. The seconds go to the rest.
    """

    def __init__(self, allowance: Allowance, tokens: int, done: float) -> None:
        self._allowance = allowance
        limits = allowance.seconds, allowance.tokens, allowance.most_tokens, allowance.elapsed
        seconds, total, most, self._began = distributed.broadcast(limits)
        self._rest = Allowance(seconds - self._began, total, most_tokens=most)
        self._already = done
        self._tokens = tokens
        self._elapsed = 0.0
        self._pace = 0.0  # seconds for a token
        self.leg = 1  # The first legs are short, since the pace is not known.
        self.is_timed = total is None

    def done(self, tokens: int) -> float:
        elapsed = self._elapsed + self._pace * (tokens - self._tokens)
        return min(self._rest.used(tokens, self._already, elapsed), 1)

    def read_clock(self, tokens: int) -> float:
        """Gives the seconds since it began."""
        elapsed = distributed.broadcast(self._allowance.elapsed) - self._began
        if tokens > self._tokens:
            self._pace = (elapsed - self._elapsed) / (tokens - self._tokens)
            self.leg = min(2 * self.leg, _LONGEST_LEG)
        self._tokens, self._elapsed = tokens, elapsed
        return elapsed
