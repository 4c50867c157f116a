"""What a step costs on this machine, learnt from the steps that are really taken."""

import math

import numpy as np

LARGEST_BATCH = 16

_DRAFT, _READ = LARGEST_BATCH, LARGEST_BATCH + 1  # after the batch sizes

# Standard deviations, all of log seconds.
_NOISE = 0.15  # of one timing
_SHARED_DRIFT, _OWN_DRIFT = 0.05, 0.004  # between timings: of the machine, and of one cost
_STEPS = 0.25  # of one batch size from a smooth curve
_OUTLIER = 2.0  # a timing can be too slow by accident, but not too fast
_OPTIMISM = 0.4


class Costs:
    """A Kalman filter over log seconds, so a busy machine is not mistaken for a costly batch.

    Costs are given in plain target steps, and the less sure ones a little low, so they get tried.
    """

    verify: list[float]  # verify[k]: a batch of k drafted tokens and the target's own
    draft: float  # one pass of the draft
    read: float  # each token that the draft catches up on

    def __init__(self, draft_share: float) -> None:
        """`draft_share` is a first guess at `draft`."""
        curve = np.log1p(0.2 * np.arange(LARGEST_BATCH))
        self._mean = np.append(curve, np.log([draft_share, draft_share / 4]))
        slope, draft = np.append(0.6 * curve, [0, 0]), np.append(0 * curve, [0.5, 0.5])
        own = np.eye(len(self._mean))
        self._spread = 100 + np.outer(slope, slope) + np.outer(draft, draft) + _STEPS**2 * own
        self._drift = _SHARED_DRIFT**2 + _OWN_DRIFT**2 * own
        self._publish(0)

    def timed_verify(self, drafted: int, seconds: float) -> None:
        self._observe(drafted, seconds)
        self._publish(drafted)

    def timed_draft(self, tokens: int, seconds: float) -> None:
        """A pass in which the draft read this many tokens."""
        if tokens <= 2:
            self._observe(_DRAFT, seconds)
        elif tokens >= 8:
            self._observe(_READ, seconds / tokens)

    def _observe(self, index: int, seconds: float) -> None:
        self._spread += self._drift
        shared = self._spread[index].copy()
        variance = shared[index] + _NOISE**2
        surprise = math.log(max(seconds, 1e-9)) - self._mean[index]
        surprise = min(surprise, _OUTLIER * math.sqrt(variance))
        gain = shared / variance
        self._mean += surprise * gain
        self._spread -= gain[:, None] * shared

    def _publish(self, known: int) -> None:
        spread = self._spread
        doubt = np.sqrt(np.abs(spread.diagonal() - 2 * spread[known] + spread[known, known]))
        *self.verify, self.draft, self.read = np.exp(
            self._mean - self._mean[0] - _OPTIMISM * doubt
        ).tolist()


class AssumedCosts(Costs):
    """Typical costs that no timing changes, for when the same call must take the same steps."""

    def __init__(self, draft_share: float, on_gpu: bool) -> None:
        on_cpu = [1, 1.45, 1.9, 1.8, *np.linspace(2.5, 6, LARGEST_BATCH - 4)]
        self.verify = np.linspace(1, 2, LARGEST_BATCH).tolist() if on_gpu else on_cpu
        self.draft, self.read = draft_share, draft_share / 4

    def timed_verify(self, drafted: int, seconds: float) -> None:
        pass

    def timed_draft(self, tokens: int, seconds: float) -> None:
        pass
