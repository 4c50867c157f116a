"""Learns what drafting and verifying cost and give, and shares out the rows of each step.

A choice is worth the tokens that it is expected to give, less the tokens that its time would have
given at the current speed. Maximising that in every step maximises tokens a second in the long run.
More sequences make a step faster in tokens, so rows get dearer, and speculation gives way.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from distill.decode.cost import LARGEST_BATCH, Costs
from distill.decode.proposers import Proposal
from distill.decode.proposers.acceptance import AcceptanceModel
from distill.decode.proposers.draft_stats import DraftStats
from distill.decode.proposers.shapes import Shapes
from distill.decode.tree import Node

_SMOOTHING = 0.015


@dataclass(frozen=True, slots=True)
class Step:
    """Holds what one pass of the target verifies."""

    proposals: Sequence[Proposal]
    nodes: list[list[Node]]  # for each sequence
    width: int  # Each sequence is padded to so many rows, or to none with 0.


@dataclass
class _Load:
    """Holds what was learnt with one number of sequences."""

    costs: Costs
    shapes: Shapes | None
    tokens_per_step: float  # of all sequences
    cost_per_step: float = 1.0


class Controller:
    """`costs` takes a number of sequences. So does `shapes`, which chooses their width on a GPU.

    With `even`, sequences must have as many rows as each other, or llama.cpp splits the pass.
    """

    def __init__(
        self,
        costs: Callable[[int], Costs],
        *,
        trees: bool = True,
        even: bool = False,
        shapes: Callable[[int], Shapes] | None = None,
    ) -> None:
        self.stats = DraftStats()
        self.acceptance = cache(lambda greedy, drawn: AcceptanceModel(drawn))
        self._loads = cache(lambda count: _Load(costs(count), shapes and shapes(count), count))
        self._trees = trees
        self._even = even or bool(shapes)
        self._count = 1

    def expect(self, sequences: int) -> None:
        """Call before each step, and before a prompt is read."""
        if sequences != self._count:
            self._count = sequences
            self.cool()

    def cool(self) -> None:
        """Call when the target has run a pass of another shape."""
        if shapes := self._load.shapes:
            shapes.now.cool()

    @property
    def costs(self) -> Costs:
        return self._load.costs

    @property
    def width(self) -> int:
        """On a GPU, each sequence has so many rows, and 1 is plain decoding. Elsewhere it is 0."""
        return shapes.now.width if (shapes := self._load.shapes) else 0

    @property
    def takes_trees(self) -> bool:
        return self._trees and self._count == 1

    @property
    def tokens_per_step(self) -> float:
        return self._load.tokens_per_step / self._count

    @property
    def read_price(self) -> float:
        return self._speed * self.costs.read

    def pass_price(self, chance: float) -> float:
        """Other sequences share a pass of the draft, if they get as far. That has this `chance`."""
        draft, read = self.costs.draft, self.costs.read
        shared = (draft - read) / (1 + chance * (self._count - 1))
        # A right guess is read in the next step. That counts once the pass itself costs little.
        later = self.stats.accuracy * (1 - 1 / self._count)
        return self._speed * (shared + read * (1 + later))

    def row_prices(self) -> list[float]:
        """Gives what one sequence pays, in tokens, by how many of its guesses are verified."""
        costs = self.costs
        if self.width or costs.is_plain_due(self._speed / self._count):
            return [0.0] * (self.width or 1)
        prices = [(cost - costs.verify[0]) / self._count for cost in costs.runs]
        if self._count > 1 and not self._even:
            prices = [
                min(p, u - costs.verify[0]) for p, u in zip(prices, costs.uneven, strict=True)
            ]
        widest = costs.widest if costs.widest < LARGEST_BATCH else None
        speed = self._speed
        return [speed * price for price in prices[:widest]]

    def share_out(self, proposals: Sequence[Proposal]) -> Step:
        """Gives the rows to the guesses that are worth most, whichever sequence they are of."""
        least = [proposal.required for proposal in proposals]
        if self.width:
            width = max(self.width if p.effort else p.width for p in proposals)
            counts = [max(width, *least)] * len(proposals)
            return _step(proposals, counts, counts[0])
        options = self._even_shares(proposals, max(least))
        if len(proposals) > 1 and not self._even:
            options += self._uneven_shares(proposals, least)
        if not options or not any(proposal.effort for proposal in proposals):
            return _step(proposals, least, max(least) * self._even)
        _, counts, width = max(options, key=lambda option: option[0])
        return _step(proposals, counts, width)

    def verified(self, step: Step, seconds: float) -> None:
        """Learns how long the target took over a step."""
        load = self._load
        efforts = [proposal.effort for proposal in step.proposals if proposal.effort]
        if efforts and self.width == 1:
            self.stats.idled(1 / self._count)
        if not efforts or self.width == 1:
            return
        read = sum(effort.tokens for effort in efforts)
        if passes := max(effort.passes for effort in efforts):
            load.costs.timed_draft(read, max(effort.seconds for effort in efforts), passes)
        if load.shapes and load.shapes.now.is_cold:
            return
        rows = [max(len(nodes), step.width) for nodes in step.nodes]
        uneven = min(rows) != max(rows)
        drafted = sum(rows) - len(rows) if uneven else rows[0] - 1
        if drafted >= len(load.costs.uneven if uneven else load.costs.runs):
            return
        if drafted < LARGEST_BATCH:
            load.costs.timed_verify(drafted, seconds, uneven=uneven)
        else:
            load.costs.timed_run(drafted, seconds)
        cost = (load.costs.uneven if uneven else load.costs.runs)[drafted]
        cost += (
            passes * load.costs.draft
            + min(read - passes, LARGEST_BATCH * len(rows)) * load.costs.read
        )
        tokens = sum(node.chance for nodes in step.nodes for node in nodes)
        load.tokens_per_step += _SMOOTHING * (tokens - load.tokens_per_step)
        load.cost_per_step += _SMOOTHING * (cost - load.cost_per_step)
        if not passes:
            self.stats.idled(cost / self._count)  # Each sequence takes part in a trial.

    def stepped(self, step: Step, tokens: Sequence[int], seconds: float) -> None:
        """Learns what a whole step gave each sequence, and took, with its drafting and sampling."""
        if (shapes := self._load.shapes) and all(p.effort for p in step.proposals):
            shapes.stepped(tokens, seconds, all(p.is_copying for p in step.proposals))

    @property
    def _load(self) -> _Load:
        return self._loads(self._count)

    @property
    def _speed(self) -> float:
        """Gives tokens in the time of a plain step."""
        return max(self._load.tokens_per_step / self._load.cost_per_step, self._count)

    def _even_shares(self, proposals: Sequence[Proposal], least: int) -> list["_Option"]:
        """A sequence that has too few guesses is padded."""
        speed, verify = self._speed, self.costs.runs
        tokens = [list(accumulate(node.chance for node in p.nodes)) for p in proposals]
        options = []
        for width in range(least, min(max(map(len, tokens)), len(verify)) + 1):
            worth = sum(own[min(width, len(own)) - 1] for own in tokens) - speed * verify[width - 1]
            options.append((worth, [width] * len(proposals), width))
        return options

    def _uneven_shares(self, proposals: Sequence[Proposal], least: list[int]) -> list["_Option"]:
        speed, prices = self._speed, self.costs.uneven
        counts = list(least)
        tokens = sum(node.chance for p in proposals for node in p.nodes[: p.required])
        optional = [(n.chance, i) for i, p in enumerate(proposals) for n in p.nodes[p.required :]]
        options = []
        for chance, number in [(0, None), *sorted(optional, reverse=True)]:
            if number is not None:
                tokens += chance
                counts[number] += 1
            if min(counts) != max(counts) and (extra := sum(counts) - len(counts)) < len(prices):
                options.append((tokens - speed * prices[extra], list(counts), 0))
        return options


_Option = tuple[float, list[int], int]  # its worth, each sequence's nodes, and the padded width


def _step(proposals: Sequence[Proposal], counts: list[int], width: int) -> Step:
    nodes = [proposal.nodes[:count] for proposal, count in zip(proposals, counts, strict=True)]
    return Step(proposals, nodes, width)
