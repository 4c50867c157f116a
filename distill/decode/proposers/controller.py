"""Decides, step by step, what is worth drafting and what is worth verifying.

A choice is worth the tokens that it is expected to give, less the tokens that its time would have
given at the current speed. Maximising that in every step maximises tokens a second in the long run.
"""

import math
from functools import cache
from itertools import accumulate
from operator import sub
from time import perf_counter

from distill.decode.cost import LARGEST_BATCH, Costs, padded
from distill.decode.drafters import NeuralDrafter
from distill.decode.drafters.block import BlockDrafter
from distill.decode.drafters.lookup import History, LookupDrafter
from distill.decode.proposers import Proposer
from distill.decode.proposers.acceptance import AcceptanceModel
from distill.decode.proposers.draft_stats import DraftStats
from distill.decode.sampling import Sampler
from distill.decode.tree import Node

_HOPELESS = 0.06  # a path's chance, below which it is not extended
_SURE = 0.8  # lookup's chance, above which the model is not asked
_LOOKAHEAD = 3  # passes of the draft that are planned ahead
_RUNNER_UP = 0.4  # how often the second guess is right, where the first is not
_COPY_GOES_ON = 0.7
_SMOOTHING = 0.015
_TYPICAL_ANSWER = 200  # tokens
_RECENT = 24  # tokens


class Controller(Proposer):
    """Merges lookup's guesses with the model's, if there is a model. `branches` allows a tree.

    With a `width`, every batch costs the same, and has room for that many rows.
    """

    def __init__(
        self,
        lookup: LookupDrafter,
        model: NeuralDrafter | None,
        costs: Costs,
        branches: bool = True,
    ) -> None:
        self.costs = costs
        self.stats = DraftStats()
        self._lookup = lookup
        self._model = model
        self._in_blocks = isinstance(model, BlockDrafter)
        self.branches = branches
        self.history: History | None = None
        self._acceptance = cache(lambda greedy, drawn: AcceptanceModel(drawn))
        self._tokens_per_step = 1.0
        self._cost_per_step = 1.0
        self._passes = 0
        self._prices: list[float] = []  # of verifying, in tokens, by how many are drafted
        self._start = self._settled = 0

    def begin(self, prompt: list[int], left: int, sampler: Sampler) -> None:
        if self.history:
            self.history.end_answer()
        self._start = self._settled = 0
        self._align(prompt)
        self._start = len(prompt)
        self._lookup.read(prompt)
        self._set_prices(LARGEST_BATCH)
        if self._model and left and self._pays_to_read(self._model, prompt, left - 1):
            began = perf_counter()
            backlog = self._model.backlog(prompt)
            self._model.read(prompt)
            if backlog > 2:
                self.costs.timed_draft(backlog, perf_counter() - began)

    def propose(self, context: list[int], left: int, room: int, sampler: Sampler) -> list[Node]:
        self._follow(context)
        self._set_prices(room)
        acceptance = self._acceptance(sampler.greedy, sampler.draws)
        model = self._ready_model(context, left)
        root = tip = Node(context[-1])
        drafted: list[Node] = []
        line = [root]
        drawn = 0
        self._passes = 0
        while tip.depth < (deepest := min(left, len(self._prices)) - 1) and tip.chance > _HOPELESS:
            forced = sampler.look_ahead(context[self._settled :])
            chances = dict.fromkeys(forced or (), 1.0)
            match = self._lookup.match(context, self.history) if forced is None else None
            if match and sampler.allows(match.token):
                chances = {match.token: acceptance.of_match(tip, match)}
            if model and forced is None and (copied := sum(chances.values())) < _SURE:
                due = self.stats.on_trial and tip is root
                due |= self._in_blocks and not model.backlog(context)
                if due or self._gain(drafted, tip, copied, deepest - tip.depth) > 0:
                    chances = self._ask(model, context, sampler, acceptance, tip, chances)
                    drawn = tip.depth if tip.draw else drawn
                else:
                    model = None
            if not chances:
                break
            ranked = sorted(chances, key=chances.__getitem__, reverse=True)
            children = [tip.grow(t, chances[t]) for t in ranked[: None if self.branches else 1]]
            drafted += children
            line.append(tip := children[0])
            context.append(tip.token)
        del context[self._settled :]
        return self._best_batch(line[: drawn + 1], drafted)

    def verified(self, nodes: list[Node], seconds: float) -> None:
        rows = max(len(nodes), self.width)
        self.costs.timed_verify(rows - 1, seconds)
        cost = self.costs.verify[rows - 1] + self._passes * self.costs.draft
        tokens = sum(node.chance for node in nodes)
        self._tokens_per_step += _SMOOTHING * (tokens - self._tokens_per_step)
        self._cost_per_step += _SMOOTHING * (cost - self._cost_per_step)
        if not self._passes:
            self.stats.idled(cost)

    def sit_out(self, context: list[int]) -> None:
        """A plain step goes by without it."""
        self._follow(context)
        self.stats.idled(1)

    @property
    def _speedup(self) -> float:
        """Gives tokens in the time of a plain step."""
        return max(self._tokens_per_step / self._cost_per_step, 1.0)

    def _follow(self, context: list[int]) -> None:
        if self.history:
            self.history.answer += context[self._settled :]
        self._align(context)

    def _align(self, context: list[int]) -> None:
        self._lookup.align(context, self._settled)
        if self._model:
            self._model.align(context, self._settled)
        self._settled = len(context)

    def _set_prices(self, room: int) -> None:
        speedup = self._speedup
        verify = padded(self.costs.verify, self.width) if self.width else self.costs.verify
        self._prices = [speedup * cost for cost in verify[: room + 1]]

    def _best_batch(self, required: list[Node], drafted: list[Node]) -> list[Node]:
        """Keeps the likeliest nodes, as many as pay. No child is likelier than its parent."""
        rest = sorted((n for n in drafted if n not in required), key=lambda n: -n.chance)
        nodes = required + rest
        worths = list(map(sub, accumulate(node.chance for node in nodes), self._prices))
        return nodes[: max(range(len(required) - 1, len(worths)), key=worths.__getitem__) + 1]

    def _worth(self, chances: list[float]) -> float:
        return max(map(sub, accumulate(sorted(chances, reverse=True), initial=1), self._prices))

    def _gain(self, drafted: list[Node], tip: Node, copied: float, depth: int) -> float:
        """Estimates what asking the model at `tip` adds to lookup's guess, of chance `copied`."""
        known = [node.chance for node in drafted]
        accuracy = self.stats.accuracy
        without = self._worth(
            known + [tip.chance * copied * _COPY_GOES_ON**n for n in range(min(depth, 3))]
        )
        right = copied + (1 - copied) * accuracy
        price = self._speedup * self.costs.draft
        spread = accuracy * (
            1 - right
        )  # A model without accuracy can't judge lookup's token either.
        gain = 0.0
        for first in (right + spread, right - spread):  # its confidence will show which
            chances = list(known)
            reach = tip.chance
            best = -math.inf
            for passes, chance in enumerate([first, *[accuracy] * (min(depth, _LOOKAHEAD) - 1)], 1):
                second = (1 - chance) * accuracy * _RUNNER_UP * self.branches
                chances += (reach * chance, reach * second)
                best = max(best, self._worth(chances) - (1 if self._in_blocks else passes) * price)
                reach *= chance
            gain += (best - without) / 2
        return gain

    def _pays_to_read(self, model: NeuralDrafter, context: list[int], left: int) -> bool:
        """Says whether the rest of the answer should repay the model's catching up."""
        expected = min(left, max(_TYPICAL_ANSWER, len(context) - self._start))
        steps = expected / max(self._tokens_per_step, 1 + self.stats.accuracy)
        price = self._speedup * self.costs.read * (model.backlog(context) - 1)
        return steps * self._gain([], Node(0), 0, left - 1) > price

    def _ready_model(self, context: list[int], left: int) -> NeuralDrafter | None:
        model = self._model
        if not model:
            return None
        if not self.stats.on_trial:
            if model.backlog(context) <= 2 or self._pays_to_read(model, context, left):
                return model
            reading = self.costs.read * min(model.backlog(context), 2 * _RECENT)
            if not self.stats.start_trial(reading, self.costs.draft):
                return None
        model.skip_to_last(context, _RECENT)
        return model

    def _ask(
        self,
        model: NeuralDrafter,
        context: list[int],
        sampler: Sampler,
        acceptance: AcceptanceModel,
        node: Node,
        copied: dict[int, float],
    ) -> dict[int, float]:
        began = perf_counter()
        backlog = model.backlog(context)
        guess = model.guess(context, sampler)
        if backlog:
            self.costs.timed_draft(backlog, perf_counter() - began)
            self._passes += 1
        first = guess.token if guess else None
        node.observers.append(lambda token: self.stats.judge(token == first))
        if not guess:
            return copied
        node.asked = True
        node.draw = guess.draw
        return acceptance.of_guess(node, guess, copied)
