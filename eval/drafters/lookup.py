"""No model: what followed the last few tokens when they were last seen."""

import numpy as np

from distill.eval.sampling import Proposal, Sampler, one_hot

_ORDERS = (4, 3, 2)


class LookupDrafter:
    def __init__(self, target_vocab: int) -> None:
        self._vocab = target_vocab
        self._follower: dict[tuple[int, ...], int] = {}  # n-gram -> where its continuation starts
        self._indexed = 0

    def rewind(self, length: int) -> None:
        if length < self._indexed:
            self._follower.clear()
            self._indexed = 0

    def read(self, context: list[int]) -> None:
        for position in range(self._indexed, len(context)):
            for order in _ORDERS:
                if position >= order:
                    self._follower[tuple(context[position - order : position])] = position
        self._indexed = len(context)

    def propose(self, context: list[int], limit: int, sampler: Sampler) -> Proposal:
        self.read(context)
        for order in _ORDERS:
            if (start := self._follower.get(tuple(context[-order:]))) is not None:
                return Proposal(context[start : start + limit])
        return Proposal()

    def forecast(self, context: list[int], rows: int, sampler: Sampler) -> np.ndarray:
        self.rewind(len(context) - rows + 1)
        ends = range(len(context) - rows + 1, len(context) + 1)
        guesses = [self.propose(context[:end], 1, sampler).tokens or [-1] for end in ends]
        return one_hot(np.array(guesses)[:, 0], self._vocab)
