"""Searches for the layers that a model can best do without, by its loss when they are gone."""

from collections.abc import Callable, Sequence
from math import isfinite

from distill.formats.samples import Sample
from distill.pruning.dropping import Dropped
from distill.util.errors import DistillError

Losses = Callable[[Sequence[Dropped]], list[float]]

_BLOCKS_TRIED = 8
_FINALISTS = 2
_WITHIN_REACH = 1.2  # times the least loss; a repair does not make up for more
_ROUNDS = 4  # of the greedy search; each reads the whole model


class Search:
    """Where a layer's number decides its kind, the kinds repeat every `period` layers."""

    def __init__(self, depth: int, losses: Losses, period: int = 1) -> None:
        self._depth = depth
        self._measure = losses
        self._known: dict[Dropped, float] = {}
        self._period = period

    @property
    def importance(self) -> list[float]:
        """Gives the loss without each layer alone."""
        return self._losses([frozenset({layer}) for layer in range(self._depth)])

    def blocks(self, count: int) -> list[float]:
        """Gives the loss without `count` adjacent layers, by the first of them."""
        starts = range(self._depth - count + 1)
        return self._losses([frozenset(range(start, start + count)) for start in starts])

    def finalists(self, count: int) -> list[Dropped]:
        """Gives the best of the adjacent blocks and the greedy choice, in order. Layer 0 stays."""
        # Whole periods can go from anywhere, and the rest only from the end.
        tail = frozenset(range(self._depth - count % self._period, self._depth))
        if len(tail) == count:
            return [tail]
        blocks = self._ranked(tail, count - len(tail), _BLOCKS_TRIED)
        drops = [*(tail | block for block in blocks), self._greedy(tail, count)]
        losses = dict(zip(drops, self._losses(drops), strict=True))
        best = sorted(losses, key=losses.__getitem__)[:_FINALISTS]
        return [best[0], *(d for d in best[1:] if losses[d] <= _WITHIN_REACH * losses[best[0]])]

    def _losses(self, drops: list[Dropped]) -> list[float]:
        if new := [dropped for dropped in drops if dropped not in self._known]:
            self._known.update(zip(new, self._measure(new), strict=True))
        return [self._known[dropped] for dropped in drops]

    def _greedy(self, dropped: Dropped, count: int) -> Dropped:
        moves = -(-(count - len(dropped)) // (self._period * _ROUNDS))
        while len(dropped) < count:
            goal = min(len(dropped) + moves * self._period, count)
            for move in self._ranked(dropped, self._period, 2 * moves + 2):
                if len(dropped) < goal and not move & dropped:
                    dropped |= move
        return dropped

    def _ranked(self, dropped: Dropped, size: int, tried: int) -> list[Dropped]:
        """Ranks the likeliest runs of `size` further layers, best first."""
        kept = [layer for layer in range(1, self._depth) if layer not in dropped]
        runs = [frozenset(kept[start : start + size]) for start in range(len(kept) - size + 1)]
        importance = self.importance
        runs = sorted(runs, key=lambda run: sum(importance[layer] for layer in run))[:tried]
        losses = self._losses([dropped | run for run in runs])
        return sorted(runs, key=dict(zip(runs, losses, strict=True)).__getitem__)


def require_finite(teacher: str, sums: float) -> None:
    """Takes any sum over the teacher's states or logits."""
    if not isfinite(sums):
        raise DistillError(
            f"{teacher} computes values that are not finite, so no cut can be judged against it. "
            "Download it again, or use an earlier checkpoint."
        )


def excerpts(samples: list[Sample]) -> list[Sample]:
    """The search tries many cuts, so it reads only these."""
    return [sample[:96] for sample in samples[:3]]


def shares(losses: list[float]) -> list[float]:
    return [loss / (sum(losses) or 1) for loss in losses]
