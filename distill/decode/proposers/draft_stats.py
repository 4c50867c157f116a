"""How well the draft model has guessed of late, and when to give an idle one another try."""

_PRIOR, _PRIOR_WEIGHT = 0.7, 8.0
_MEMORY = 128  # guesses
_TRIAL_SHARE = 0.01  # of the time
_TRIAL_MISSES, _TRIAL_GUESSES = 3, 8


class DraftStats:
    def __init__(self) -> None:
        self.accuracy = _PRIOR  # the share of its guesses that were right
        self._weight, self._savings = _PRIOR_WEIGHT, 0.0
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
        """Starts one if idle time has paid for it. Old evidence then counts for little."""
        cost = reading + _TRIAL_MISSES * guessing
        if self._savings < cost:
            return False
        self._savings, self._weight = 0.0, _PRIOR_WEIGHT
        self._misses_left, self._guesses_left = _TRIAL_MISSES, _TRIAL_GUESSES
        return True
