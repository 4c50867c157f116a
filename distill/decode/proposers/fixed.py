"""Proposes a chain of one length from one drafter, as llama-server does."""

from distill.decode.drafters import Drafter
from distill.decode.drafters.lookup import LookupDrafter
from distill.decode.drafters.predicted import Prediction
from distill.decode.proposers import Proposal, Proposer
from distill.decode.sampling import Guess, Sampler
from distill.decode.tree import Node
from distill.llamacpp.contexts.passes import Passes

_SURE_RUN = 3  # After so many tokens of a prediction, it is trusted over the drafter.


class FixedLength(Proposer):
    def __init__(self, drafter: Drafter, length: int, prediction: Prediction | None = None) -> None:
        self._drafter = drafter
        self._prediction = prediction
        self._length = length
        self._settled = 0

    def begin(self, prompt: list[int], left: int) -> None:
        self._drafter.draft_at_most(self._length)
        self._drafter.align(prompt, 0)
        self._settled = len(prompt)

    def read(self, context: list[int]) -> Passes[None]:
        return self._drafter.read(context)

    def propose(
        self, context: list[int], left: int, room: int, sampler: Sampler
    ) -> Passes[Proposal]:
        self._drafter.align(context, self._settled)
        if self._prediction:
            self._prediction.align(self._settled)
        self._settled = len(context)
        nodes = [Node(context[-1])]
        for _ in range(min(self._length, left - 1, room)):
            forced = sampler.look_ahead(context[self._settled :])
            predicted = self._predicted(context, sampler) if forced is None else None
            if (forced := predicted or forced) is None:
                guess = yield from self._drafter.guess(context, sampler)
            else:
                guess = Guess({forced[0]: 1.0}) if forced else None
            if not guess:
                break
            nodes[-1].draw = guess.draw
            nodes[-1].asked = forced is None and not isinstance(self._drafter, LookupDrafter)
            nodes.append(nodes[-1].grow(guess.token))
            nodes[-1].is_predicted = bool(predicted)
            context.append(guess.token)
        del context[self._settled :]
        return Proposal.of_all(nodes, self._length + 1)

    def _predicted(self, context: list[int], sampler: Sampler) -> list[int] | None:
        match = self._prediction.match(context) if self._prediction else None
        is_sure = match and match.length >= _SURE_RUN and sampler.allows(match.token)
        return [match.token] if match and is_sure else None
