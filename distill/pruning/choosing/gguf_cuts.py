"""Chooses which of a GGUF's layers and experts go, by the loss on held-out text."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

import numpy as np

from distill.formats.gguf_file import GGUFFile, gguf_bytes
from distill.formats.pruning import Candidate, Thinning
from distill.formats.samples import Sample
from distill.llamacpp.layers.cutting import BLOCK, period_of
from distill.llamacpp.layers.experts import Kept, expert_count, is_routed, possible_counts
from distill.pruning.choosing.experts import Usage, best_experts, usage_of
from distill.pruning.choosing.gguf_judge import GGUFJudge
from distill.pruning.choosing.search import Search
from distill.pruning.dropping import Dropped
from distill.pruning.job import Size
from distill.util.errors import DistillError
from distill.util.progress import Advance
from distill.util.units import show_bytes, show_count

_PADDING = 32  # bytes after a tensor, at most


@dataclass(frozen=True, eq=False)
class Cut:
    dropped: Dropped = frozenset()
    experts: Kept = field(default_factory=dict)  # With none, all stay.

    @property
    def count(self) -> int:
        return len(next(iter(self.experts.values()), ()))


class Sizes:
    """Works out what a cut would take, in the unit of `size`."""

    def __init__(self, file: GGUFFile, size: Size) -> None:
        self._file = file
        self._size = size
        self.experts = expert_count(file)
        self._routed, self._others = np.zeros((2, file.setting("block_count") + 1))
        for name, tensor in file.tensors.items():
            layer = int(block[1]) if (block := BLOCK.fullmatch(name)) else -1
            own = tensor.data.nbytes if size.in_bytes else prod(tensor.dims)
            (self._routed if is_routed(file, name) else self._others)[layer] += own
        if size.in_bytes:
            beside = gguf_bytes(file.parts[0]) - self.of(frozenset(), self.experts)
            self._others[-1] += beside + _PADDING * len(file.tensors)

    def of(self, dropped: Dropped, experts: int) -> float:
        sizes = self._others + self._routed * experts / max(self.experts, 1)
        return float(np.delete(sizes, list(dropped)).sum())

    def most_experts(self, dropped: Dropped) -> int | None:
        """Gives None if even the fewest are too many."""
        counts = [*possible_counts(self._file), self.experts]
        return max((n for n in counts if self.of(dropped, n) <= self._size.most), default=None)

    def fewest_layers(self, experts: int) -> int | None:
        """Says how many must go, whichever they are."""
        depth, period = self._file.depth, period_of(self._file)
        smallest = sorted(range(1, depth), key=lambda layer: -self.of(frozenset({layer}), experts))
        counts = range(0, depth, period)
        fitting = (
            n for n in counts if self.of(frozenset(smallest[:n]), experts) <= self._size.most
        )
        return next(fitting, None)

    def require_reachable(self, name: str) -> None:
        show = show_bytes if self._size.in_bytes else show_count
        fewest = min(possible_counts(self._file), default=self.experts)
        if self.fewest_layers(self.experts) == 0:
            whole = show(self.of(frozenset(), self.experts))
            raise DistillError(f"--size is not below the {whole} of {name}. Give a smaller one.")
        if self.fewest_layers(fewest) is None:
            raise DistillError(
                f"no cut of {name} by layers and experts has only {show(self._size.most)}. "
                "Give a larger --size, or a folder as --out, which can be narrowed too."
            )


class Chooser:
    """It asks for the `texts`, to fit on and to choose on, only when it needs them."""

    def __init__(
        self,
        judge: GGUFJudge,
        passages: list[Sample],
        texts: Callable[[], tuple[list[Sample], list[Sample]]],
        seed: int,
        advance: Advance,
    ) -> None:
        self.judge = judge
        self.search: Search = judge.search(passages, advance)
        self.candidates: list[Candidate] = []
        self._file = judge.bypass.model.file
        self._passages = passages
        self._texts = texts
        self._seed = seed
        self._advance = advance
        self._rankings: dict[str, float] = {}

    @cached_property
    def texts(self) -> tuple[list[Sample], list[Sample]]:
        return self._texts()

    def layers(self, count: int) -> list[Dropped]:
        """Gives sets of so many layers to drop, the best first."""
        if not count:
            return [frozenset()]
        return self.judge.ranked(self.search.finalists(count), self._passages, self._advance)

    def experts(self, count: int) -> Kept:
        """The first call tries every ranking. Later ones use the one that was best."""
        if count == expert_count(self._file):
            return {}
        for name, scores in [] if self._rankings else self._scores.items():
            self._advance(0.5, f"trying the best {count} experts by {name}")
            self._rankings[name] = self.loss(Cut(experts=best_experts(self._file, scores, count)))
        return best_experts(self._file, self._scores[self._ranking], count)

    def of_size(self, size: Size) -> list[Cut]:
        """Tries it by experts alone, by layers alone, and by both. The best comes first."""
        sizes, period = Sizes(self._file, size), period_of(self._file)
        least = sizes.fewest_layers(min(possible_counts(self._file), default=sizes.experts)) or 0
        alone = sizes.fewest_layers(sizes.experts)
        most = (self._file.depth - 1) // period * period if alone is None else alone
        between = (least + (most - least) // 3) // period * period
        losses = {}
        for count in sorted({least, between, most if alone else least}):
            dropped = self.layers(count)[0]
            if (experts := sizes.most_experts(dropped)) is not None:
                cut = Cut(dropped, self.experts(experts))
                losses[cut] = self.loss(cut)
        cuts = sorted(losses, key=losses.__getitem__)
        depth, whole = self._file.depth, sizes.experts
        self.candidates = [
            Candidate(layers=depth - len(cut.dropped), experts=cut.count or whole, kl=losses[cut])
            for cut in cuts
        ]
        return cuts

    def loss(self, cut: Cut) -> float:
        return self.judge.score(cut.dropped, self.texts[1], cut.experts).kl

    def thinning(self, cut: Cut) -> Thinning | None:
        if not cut.experts:
            return None
        kept = {str(n): list(own) for n, own in cut.experts.items() if n not in cut.dropped}
        return Thinning(
            before=expert_count(self._file),
            after=cut.count,
            kept=kept,
            ranking=self._ranking,
            kl=self._rankings,
            usage={name: sums.tolist() for name, sums in vars(self._usage).items()},
        )

    @property
    def _ranking(self) -> str:
        return min(self._rankings, key=self._rankings.__getitem__)

    @cached_property
    def _usage(self) -> Usage:
        return usage_of(self.judge.bypass, self.texts[0], self._advance)

    @property
    def _scores(self) -> dict[str, np.ndarray]:
        return self._usage.scores(self._seed)
