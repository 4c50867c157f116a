"""Proposes a chain of one length from one drafter, as llama-server does."""

from distill.decode.drafters import Drafter, NeuralDrafter
from distill.decode.proposers import Proposer
from distill.decode.sampling import Guess, Sampler
from distill.decode.tree import Node


class FixedLength(Proposer):
    def __init__(self, drafter: Drafter, length: int, *, padded: bool = False) -> None:
        self.width = length + 1 if padded else 0
        self._drafter = drafter
        self._length = length
        self._settled = 0
        self._neural = isinstance(drafter, NeuralDrafter)

    def begin(self, prompt: list[int], left: int, sampler: Sampler) -> None:
        self._drafter.align(prompt, 0)
        self._drafter.read(prompt)
        self._settled = len(prompt)

    def propose(self, context: list[int], left: int, room: int, sampler: Sampler) -> list[Node]:
        self._drafter.align(context, self._settled)
        self._settled = len(context)
        nodes = [Node(context[-1])]
        for _ in range(min(self._length, left - 1, room)):
            if (forced := sampler.look_ahead(context[self._settled :])) is None:
                guess = self._drafter.guess(context, sampler)
            else:
                guess = Guess({forced[0]: 1.0}) if forced else None
            if not guess:
                break
            nodes[-1].draw = guess.draw
            nodes[-1].asked = self._neural and forced is None
            nodes.append(nodes[-1].grow(guess.token))
            context.append(guess.token)
        del context[self._settled :]
        return nodes
