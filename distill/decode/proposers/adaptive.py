"""Decides what is worth drafting for one sequence, at the controller's prices."""

import math
from itertools import accumulate
from operator import sub
from time import perf_counter

from distill.decode.cost import LARGEST_BATCH
from distill.decode.drafters import Drafter
from distill.decode.drafters.lookup import LONGEST_MATCH, History, LookupDrafter, Match
from distill.decode.drafters.predicted import Prediction
from distill.decode.proposers import Effort, Proposal, Proposer
from distill.decode.proposers.acceptance import AcceptanceModel
from distill.decode.proposers.controller import Controller
from distill.decode.sampling import Sampler
from distill.decode.tree import Node
from distill.llamacpp.contexts.passes import Passes

_HOPELESS = 0.06  # a path's chance, below which it is not extended
_SURE = 0.8  # lookup's chance, above which the model is not asked
_LOOKAHEAD = 3  # passes of the draft that are planned ahead
_RUNNER_UP = 0.4  # how often the second guess is right, where the first is not
_COPY_GOES_ON = 0.7
_TYPICAL_ANSWER = 200  # tokens
_RECENT = 24  # tokens


class Adaptive(Proposer):
    """Merges lookup's guesses with the model's, if there is a model. `branches` allows a tree."""

    def __init__(
        self,
        controller: Controller,
        lookup: LookupDrafter,
        model: Drafter | None,
        history: History | None = None,
        branches: bool = True,
        prediction: Prediction | None = None,
    ) -> None:
        self._prediction = prediction
        self._controller = controller
        self._stats = controller.stats
        self._lookup = lookup
        self._model = model
        self._history = history
        self._may_branch = branches
        self._prices: list[float] = []  # of verifying, in tokens, by how many are drafted
        self._reads_prompt = False
        self._effort = Effort()
        self._start = self._settled = 0

    def begin(self, prompt: list[int], left: int) -> None:
        self._settled = 0
        self._align(prompt)
        self._start = len(prompt)
        self._prices = self._controller.row_prices()
        if model := self._model:
            model.draft_at_most(LARGEST_BATCH - 1)
            drafts = left and self._controller.width != 1
            self._reads_prompt = bool(drafts) and self._pays_to_read(model, prompt, left - 1)

    def read(self, context: list[int]) -> Passes[None]:
        if self._model and self._reads_prompt:
            began = perf_counter()
            backlog = self._model.backlog(context)
            yield from self._model.read(context)
            if backlog > 2 >= self._model.backlog(context):
                self._controller.costs.timed_draft(backlog, perf_counter() - began)

    def propose(
        self, context: list[int], left: int, room: int, sampler: Sampler
    ) -> Passes[Proposal]:
        self._align(context)
        root = tip = Node(context[-1])
        is_copying = bool(self._controller.width) and self._is_in_a_copy(context)
        if self._controller.width == 1:
            return Proposal([root], 1, effort=Effort(), is_copying=is_copying)
        self._prices = self._controller.row_prices()[: room + 1]
        acceptance = self._controller.acceptance(sampler.greedy, sampler.draws)
        model = self._ready_model(context, left)
        drafted: list[Node] = []
        line = [root]
        drawn = 0
        self._effort = Effort()
        while tip.depth < (deepest := min(left, len(self._prices)) - 1) and tip.chance > _HOPELESS:
            if tip.depth >= LARGEST_BATCH - 1 and tip.chance < self._prices[-1] - self._prices[-2]:
                break
            forced = sampler.look_ahead(context[self._settled :])
            chances = dict.fromkeys(forced or (), 1.0)
            match = self._match(context) if forced is None else None
            if match and sampler.allows(match.token):
                chances = {match.token: acceptance.of_match(tip, match)}
            if model and forced is None and (copied := sum(chances.values())) < _SURE:
                due = self._stats.on_trial and tip is root
                due |= model.in_blocks and not model.backlog(context)
                if due or self._gain(model, drafted, tip, copied, deepest - tip.depth) > 0:
                    chances = yield from self._ask(
                        model, context, sampler, acceptance, tip, chances
                    )
                    drawn = tip.depth if tip.draw else drawn
                else:
                    model = None
            if not chances:
                break
            ranked = sorted(chances, key=chances.__getitem__, reverse=True)
            children = [tip.grow(t, chances[t]) for t in ranked[: None if self._branches else 1]]
            if match and match.source == "prediction" and match.token in tip.children:
                tip.children[match.token].is_predicted = True
            drafted += children
            line.append(tip := children[0])
            context.append(tip.token)
        del context[self._settled :]
        required = line[: drawn + 1]
        # No child is likelier than its parent, so parents come first.
        rest = sorted((n for n in drafted if n not in required), key=lambda n: -n.chance)
        nodes = (required + rest)[: len(self._prices)]
        return Proposal(nodes, len(required), effort=self._effort, is_copying=is_copying)

    @property
    def _branches(self) -> bool:
        return self._may_branch and self._controller.takes_trees

    def _is_in_a_copy(self, context: list[int]) -> bool:
        predicted = self._prediction.match(context) if self._prediction else None
        return bool(predicted and predicted.length >= LONGEST_MATCH) or self._lookup.is_in_a_copy(
            context
        )

    def _match(self, context: list[int]) -> Match | None:
        predicted = self._prediction.match(context) if self._prediction else None
        if predicted and predicted.length >= LONGEST_MATCH:
            return predicted
        found = self._lookup.match(context, self._history)
        return (
            predicted if predicted and predicted.length >= (found.length if found else 0) else found
        )

    def _align(self, context: list[int]) -> None:
        if self._prediction:
            self._prediction.align(self._settled)
        self._lookup.align(context, self._settled)
        if self._model:
            self._model.align(context, self._settled)
        self._settled = len(context)

    def _worth(self, chances: list[float]) -> float:
        return max(map(sub, accumulate(sorted(chances, reverse=True), initial=1), self._prices))

    def _gain(
        self, model: Drafter, drafted: list[Node], tip: Node, copied: float, depth: int
    ) -> float:
        """Estimates what asking the model at `tip` adds to lookup's guess, of chance `copied`."""
        known = [node.chance for node in drafted]
        accuracy = self._stats.accuracy
        without = self._worth(
            known + [tip.chance * copied * _COPY_GOES_ON**n for n in range(min(depth, 3))]
        )
        right = copied + (1 - copied) * accuracy
        price = self._controller.pass_price(tip.chance)
        # A model without accuracy can't judge lookup's token either.
        spread = accuracy * (1 - right)
        gain = 0.0
        for first in (right + spread, right - spread):  # its confidence will show which
            chances = list(known)
            reach = tip.chance
            best = -math.inf
            for passes, chance in enumerate([first, *[accuracy] * (min(depth, _LOOKAHEAD) - 1)], 1):
                second = (1 - chance) * accuracy * _RUNNER_UP * self._branches
                chances += (reach * chance, reach * second)
                best = max(best, self._worth(chances) - (1 if model.in_blocks else passes) * price)
                reach *= chance
            gain += (best - without) / 2
        return gain

    def _pays_to_read(self, model: Drafter, context: list[int], left: int) -> bool:
        """Says whether the rest of the answer should repay the model's catching up."""
        expected = min(left, max(_TYPICAL_ANSWER, len(context) - self._start))
        steps = expected / max(self._controller.tokens_per_step, 1 + self._stats.accuracy)
        price = self._controller.read_price * (model.backlog(context) - 1)
        return steps * self._gain(model, [], Node(0), 0, left - 1) > price

    def _ready_model(self, context: list[int], left: int) -> Drafter | None:
        model = self._model
        if not model:
            return None
        if not self._stats.on_trial:
            if model.backlog(context) <= 2 or self._pays_to_read(model, context, left):
                return model
            reading = self._controller.costs.read * min(model.backlog(context), 2 * _RECENT)
            if not self._stats.start_trial(reading, self._controller.costs.draft):
                return None
        model.skip_to_last(context, _RECENT)
        return model

    def _ask(
        self,
        model: Drafter,
        context: list[int],
        sampler: Sampler,
        acceptance: AcceptanceModel,
        node: Node,
        copied: dict[int, float],
    ) -> Passes[dict[int, float]]:
        began = perf_counter()
        backlog = model.backlog(context)
        guess = yield from model.guess(context, sampler)
        if backlog:
            self._effort.passes += 1
            self._effort.tokens += backlog
            self._effort.seconds += perf_counter() - began
        first = guess.token if guess else None
        node.observers.append(lambda token: self._stats.judge(token == first))
        if not guess:
            return copied
        node.asked = True
        node.draw = guess.draw
        return acceptance.of_guess(node, guess, copied)


class Untimed(Adaptive):
    """Has a controller to itself, which no clock moves. So its steps depend on the text alone."""

    def propose(
        self, context: list[int], left: int, room: int, sampler: Sampler
    ) -> Passes[Proposal]:
        proposal = yield from super().propose(context, left, room, sampler)
        step = self._controller.share_out([proposal])
        self._controller.verified(step, 0)
        return Proposal.of_all(step.nodes[0], step.width)
