"""Learns what a step costs on this machine, and works out the speed that follows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from distill.formats.gguf_file import GGUFFile
from distill.formats.report import BreakEven

_TIE = 1.01  # Timings can't tell closer speeds apart.
LARGEST_BATCH = 16
LONGEST_RUN = 64  # rows, for a lone sequence on a CPU. Those past the largest batch cost alike.
WIDTHS = range(1, LARGEST_BATCH + 1)  # of a step on a GPU
COLD_STEPS = 2  # After a change of shape, a GPU runs a step kernel by kernel, and records the next.

# What batches typically cost, in plain steps.
ON_GPU = np.linspace(1, 2, LARGEST_BATCH).tolist()
ON_KERNEL = [1, 1.05, 1.15, 1.25, *np.linspace(1.45, 3.6, LARGEST_BATCH - 4).tolist()]
ON_CPU = [1, 1.45, 1.9, 1.8, *np.linspace(2.5, 6, LARGEST_BATCH - 4).tolist()]

_DRAFTS = slice(-2, None)  # A pass and a token read come after the batch sizes.
_ROW = 0.2  # what one more row typically adds to a plain step of one sequence
_NEW_EXPERTS = 0.7  # Adjacent tokens share more experts than random ones, so a row counts as less.
_FURTHER = 0.8  # It is a little low at first, so that such runs are tried.
_DEAREST = 4  # One slow step must not rule them out for good.
_READING = 0.15  # what one more token typically adds to a pass of a draft
_ALWAYS_TRIED = 4  # Batches up to this size look free until timed, as one may be oddly cheap.
_FIRST_PLAIN_STEPS = 3
_PLAIN_SHARE = 0.005  # of the time may be lost to timing plain steps again
_LEAST_GAIN = 0.06
_COLD_PASSES = 2  # A draft's first reading and first guess also load its weights.

# Standard deviations, all of log seconds.
_NOISE = 0.15  # of one timing
_SHARED_DRIFT = 0.05  # The whole machine's speed drifts this much between timings.
_OWN_DRIFT = 0.004  # One cost alone drifts this much.
_STEPS = 0.25  # of one batch size from a smooth curve
_UNEVEN = 0.15  # of all uneven batches from even ones, since llama.cpp builds each a new graph
_OUTLIER = 2.0  # a timing can be too slow by accident, but not too fast
_OPTIMISM = 0.4

# Of decoding in general, checked against SmolLM2-360M on benchmarks/tuning.jsonl.
_COPYING = 0.15  # This share of steps follows an n-gram.
_COPY = 0.7  # Each token of an n-gram has this chance.
_DOUBT = 0.6  # how far the draft's confidence tells a likely guess from an unlikely one
_DEEPER = 0.95  # A deeper guess keeps this share of the agreement.
_RUNNER_UP = 0.45  # A runner-up has this share of it.
_OVERHEAD = 0.03  # of a step, outside llama.cpp

# However small a layer is, a GPU takes about as long to start its kernels as to read so many bytes.
_LAYER_BYTES = 50e6


@dataclass(frozen=True)
class Routing:
    """In a mixture of experts each row brings experts of its own, which must be read too."""

    share: float = 0.0  # of a plain step's bytes are experts'
    used: float = 1.0  # A token uses this share of the experts.

    @classmethod
    def of(cls, file: GGUFFile) -> "Routing":
        used = np.max(file.setting("expert_used_count", 1)) / (file.setting("expert_count") or 1)
        experts = sum(t.data.nbytes for name, t in file.tensors.items() if "_exps" in name)
        return cls(float(used * experts / file.step_bytes), float(used)) if experts else cls()

    def added(self, rows: np.ndarray | int) -> np.ndarray:
        """Gives what reading their further experts adds to a plain step."""
        touched = 1 - (1 - self.used) ** (1 + _NEW_EXPERTS * (np.asarray(rows) - 1))
        return np.asarray(self.share * (touched / self.used - 1))

    def priced(self, verify: list[float]) -> list[float]:
        """Adds that to the costs of a dense model's batches."""
        return (verify + self.added(np.arange(len(verify)) + 1)).tolist()


DENSE = Routing()


class Costs:
    """Tracks log seconds with a Kalman filter, so a busy machine is not taken for a costly batch.

    Costs are given in plain target steps, and the less sure ones a little low, so they get tried.
    """

    verify: list[float]  # verify[k]: each sequence has k drafted tokens and the target's own
    uneven: list[float]  # uneven[k]: there are k drafted tokens in all, and not as many in each
    draft: float  # one pass of the draft
    read: float  # each further token that the draft reads in a pass
    widest = LARGEST_BATCH  # A sequence may have so many rows.
    _further = 0.0  # A row past the largest batch costs this share of one within it, on average.

    def __init__(self, draft_share: float, sequences: int = 1, routing: Routing = DENSE) -> None:
        """`draft_share` is a first guess at `draft`, with one sequence."""
        drafted = np.arange(LARGEST_BATCH)
        rows = sequences + np.append(sequences * drafted, drafted)
        usual = 1 + _ROW * (1 - routing.share / 2) * (rows - 1) + routing.added(rows)
        curve = np.log(usual / (plain := usual[0]))
        passes = draft_share * np.array([1, _READING]) / plain
        self._mean = np.append(curve, np.log(passes))
        slope = np.append(0.6 * curve, [0, 0])
        draft = np.append(0 * curve, [0.5, 0.5])
        uneven = np.repeat([0, _UNEVEN, 0], [LARGEST_BATCH, LARGEST_BATCH, 2])
        own = np.eye(len(self._mean))
        shared = sum(np.outer(doubt, doubt) for doubt in (slope, draft, uneven))
        # A draft's pass costs more with each sequence, which its reading of a prompt does not show.
        alone = _STEPS * np.repeat([1 / sequences, sequences**0.5], [len(curve), 2])
        self._spread = 100 + shared + np.diag(alone**2)
        self._drift = _SHARED_DRIFT**2 + _OWN_DRIFT**2 * own
        self._draft_passes = 0
        self._further = _FURTHER * (sequences == 1)
        self._untried = set(range(2 * LARGEST_BATCH))
        self._always_tried = range(_ALWAYS_TRIED if sequences == 1 and not routing.share else 0)
        self.widest = max(len(self._always_tried), 2)  # A wide step is reached by degrees.
        self._plain_steps = _FIRST_PLAIN_STEPS * (sequences == 1)
        self._since_plain = 0  # steps
        self._publish(0)

    def is_plain_due(self, speedup: float) -> bool:
        """All is priced by the plain step, which a draft that always has a guess never takes."""
        is_stale = _PLAIN_SHARE * self._since_plain > max(speedup - 1, _LEAST_GAIN)
        return is_stale or self._plain_steps < _FIRST_PLAIN_STEPS

    @property
    def runs(self) -> list[float]:
        """Gives `verify`, which goes on to longer runs once the largest batch has been timed."""
        if not self._further or LARGEST_BATCH - 1 in self._untried:
            return self.verify
        last, row = self.verify[-1], self._further * self.verify[-1] / LARGEST_BATCH
        return self.verify + [last + row * n for n in range(1, LONGEST_RUN - LARGEST_BATCH + 1)]

    def timed_run(self, drafted: int, seconds: float) -> None:
        """A longer run says more about what its further rows cost."""
        further = drafted + 1 - LARGEST_BATCH
        share = (seconds / math.exp(self._mean[LARGEST_BATCH - 1]) - 1) * LARGEST_BATCH / further
        self._further += (
            (min(max(share, 0.05), _DEAREST) - self._further) * further / (4 * LONGEST_RUN)
        )

    def timed_verify(self, drafted: int, seconds: float, *, uneven: bool = False) -> None:
        size = drafted + LARGEST_BATCH * uneven
        self._observe(slice(size, size + 1), (1,), seconds)
        self._untried.discard(size)
        self._plain_steps += not size
        self._since_plain = (self._since_plain + 1) * bool(size)
        if not uneven:
            self.widest = min(max(self.widest, (3 * drafted + 4) // 2), LARGEST_BATCH)
        self._publish(size)

    def timed_draft(self, tokens: int, seconds: float, passes: int = 1) -> None:
        """Learns from passes in which the draft read this many tokens in all."""
        self._draft_passes += 1
        # If the draft set the scale, a wrong first guess at its share would bend `verify`.
        if self._draft_passes > _COLD_PASSES and len(self._untried) < 2 * LARGEST_BATCH:
            self._observe(_DRAFTS, (passes, tokens - passes), seconds)

    def _observe(self, costs: slice, counts: tuple[int, ...], seconds: float) -> None:
        """The time was a sum of these costs. Each learns from it by its share of that sum."""
        self._spread += self._drift
        parts = np.exp(self._mean[costs]) * counts
        shares = parts / (expected := parts.sum())
        shared = shares @ self._spread[costs]
        variance = shared[costs] @ shares + _NOISE**2
        surprise = math.log(max(seconds, 1e-9) / expected)
        surprise = min(surprise, _OUTLIER * math.sqrt(variance))
        gain = shared / variance
        self._mean += surprise * gain
        self._spread -= gain[:, None] * shared

    def _publish(self, known: int) -> None:
        spread = self._spread
        doubt = np.sqrt(np.abs(spread.diagonal() - 2 * spread[known] + spread[known, known]))
        costs = np.exp(self._mean - self._mean[0] - _OPTIMISM * doubt).tolist()
        self.verify, self.uneven = costs[:LARGEST_BATCH], costs[LARGEST_BATCH : 2 * LARGEST_BATCH]
        self.draft, self.read = costs[_DRAFTS]
        for drafted in self._untried.intersection(self._always_tried):
            self.verify[drafted] = self.verify[0]


class AssumedCosts(Costs):
    """No timing changes these costs, so the same call always takes the same steps."""

    def __init__(self, draft_share: float, verify: list[float]) -> None:
        self.verify = self.uneven = verify
        self.draft = draft_share
        self.read = draft_share * _READING

    def is_plain_due(self, speedup: float) -> bool:
        return False

    def timed_verify(self, drafted: int, seconds: float, *, uneven: bool = False) -> None:
        pass

    def timed_draft(self, tokens: int, seconds: float, passes: int = 1) -> None:
        pass


def step_work(weight_bytes: float, layers: int, on_gpu: bool) -> float:
    """Gives a measure that a step's time is roughly in proportion to."""
    return weight_bytes + on_gpu * layers * _LAYER_BYTES


def padded(verify: list[float], width: int) -> list[float]:
    """Gives the costs of batches that are all padded to `width` rows."""
    return [verify[width - 1]] * width


def ceiling(verify: list[float]) -> float:
    """Gives the speed-up from a free draft that is always right."""
    return max((drafted + 1) / cost for drafted, cost in enumerate(verify))


def break_even(verify: list[float], draft: float, length: int | None) -> BreakEven:
    """Says what a chain of this `length` must reach to be as fast as plain decoding.

    Without one, the length that asks least. Above 1, even a perfect draft would lose.
    """

    def at(k: int) -> BreakEven:
        spare = verify[min(k, len(verify) - 1)] * max((k + 1) / len(verify), 1) + k * draft - 1
        chances = np.linspace(0, 1, 1001)
        accepted = np.sum(chances[:, None] ** np.arange(1, k + 1), 1)
        agreement = float(np.interp(spare, accepted, chances, right=spare / k))
        return BreakEven(length=k, acceptance=spare / k, agreement=agreement)

    lengths = [length] if length else range(1, len(verify))
    return min(map(at, lengths), key=lambda row: row.agreement)


def best_length(verify: list[float], draft: float, agreement: float) -> tuple[int, float]:
    """Gives the best fixed length and its speed-up. `verify[k]` is the cost of k drafted tokens."""
    lengths = np.arange(len(verify))
    speedups = verify[0] * np.cumsum(agreement**lengths) / (verify + lengths * draft)
    best = int(speedups[1:].argmax()) + 1
    return best, float(speedups[best])


def expected_steady_speedup(verify: list[float], draft: float, agreement: float) -> float:
    """Predicts the same as `expected_speedup` on a GPU, which verifies chains of one width."""
    speedups = (expected_speedup(padded(verify, w), draft, agreement, False) for w in WIDTHS[1:])
    return max(1.0, *speedups)


def expected_speedup(
    verify: list[float], draft: float, agreement: float, branches: bool = True
) -> float:
    """Predicts the controller's speed-up, with n-grams and a model of this cost and agreement.

    Each step falls in one kind of text and takes the best batch for it. At the fastest speedup, the
    steps' tokens just pay for their time, so iterating finds it (Dinkelbach's method).
    """
    # A draft misses half as often where the text repeats itself, and n-grams have those steps.
    agreement = max(agreement - _COPYING * (1 - agreement) / 2 / (1 - _COPYING), 0)
    doubt = min(agreement, 1 - agreement) * _DOUBT
    kinds = [(_COPYING, _choices(verify, 0, _COPY, _COPY, 0))]
    for first in (agreement + doubt, agreement - doubt):
        runner_up = agreement * _RUNNER_UP * branches
        choices = _choices(verify, draft, first, agreement * _DEEPER, runner_up)
        kinds.append(((1 - _COPYING) / 2, choices))
    speedup = 1.0
    for _ in range(8):
        best = [share * max(rows, key=lambda r: r[0] - speedup * r[1]) for share, rows in kinds]
        tokens, time = np.sum(best, 0)
        speedup = float(tokens / time)
    return speedup


def _choices(
    verify: list[float], draft: float, first: float, later: float, runner_up: float
) -> np.ndarray:
    """Gives the tokens and the time of each depth and size of batch, as [choices, 2]."""
    rows = [(1.0, verify[0])]
    chances = []
    reach = 1.0
    for passes, chance in enumerate([first, *[later] * 6], 1):
        chances += [reach * chance, reach * (1 - chance) * runner_up]
        reach *= chance
        tokens = 1 + np.cumsum(sorted(chances, reverse=True))
        rows += zip(tokens, np.add(verify[1:], passes * draft + _OVERHEAD), strict=False)
    return np.array(rows)


class Rated(Protocol):
    @property
    def speedup(self) -> float: ...
    @property
    def agreement(self) -> float: ...
    @property
    def cost(self) -> float: ...


Draft = TypeVar("Draft", bound=Rated)


def fastest(drafts: Sequence[Rated]) -> int:
    """Weak drafts all get lookup's speed. A tie goes to agreement, and then to cost."""
    best = max(draft.speedup for draft in drafts)
    tied = [number for number, draft in enumerate(drafts) if draft.speedup * _TIE >= best]
    return max(tied, key=lambda number: (drafts[number].agreement, -drafts[number].cost))


def fastest_first(drafts: Sequence[Draft]) -> list[Draft]:
    left = list(drafts)
    return [left.pop(fastest(left)) for _ in drafts]
