"""A draft that stops helping is switched off. Up to 1% of the time goes to trying it again."""

_PRIOR = 0.7
_PRIOR_WEIGHT = 8.0
_MEMORY = 128  # guesses
_TRIAL_SHARE = 0.01  # of the time
_TRIAL_MISSES = 3
_TRIAL_GUESSES = 8


class DraftStats:
    def __init__(self) -> None:
        self.accuracy = _PRIOR  # the share of its guesses that were right
        self._weight = _PRIOR_WEIGHT
        self._savings = 0.0
        self._misses_left = self._guesses_left = 0

    @property
    def on_trial(self) -> bool:
        return self._misses_left > 0 and self._guesses_left > 0

    def judge(self, hit: bool) -> None:
        self._weight = min(self._weight + 1, _MEMORY)
        self.accuracy += (hit - self.accuracy) / self._weight
        self._misses_left -= not hit
        self._guesses_left -= 1

    def idled(self, cost: float) -> None:
        """A step of this cost went by without the draft."""
        self._savings += _TRIAL_SHARE * cost

    def start_trial(self, reading: float, guessing: float) -> bool:
        """Starts a trial if the idle time has paid for it. Old evidence then counts for little."""
        cost = reading + _TRIAL_MISSES * guessing
        if self._savings < cost:
            return False
        self._savings = 0.0
        self._weight = _PRIOR_WEIGHT
        self._misses_left = _TRIAL_MISSES
        self._guesses_left = _TRIAL_GUESSES
        return True
