"""Whatever can guess the target's next tokens: one file for each kind."""

from typing import Protocol

import numpy as np

from distill.eval.sampling import Proposal, Sampler


class Drafter(Protocol):
    """Between rewinds, each `context` that a drafter is given extends the one before."""

    def rewind(self, length: int) -> None:
        """Forgets all but the first `length` tokens."""

    def read(self, context: list[int]) -> None:
        """Takes in a prompt, so that its cost can be told apart from drafting's."""

    def propose(self, context: list[int], limit: int, sampler: Sampler) -> Proposal:
        """Up to `limit` tokens to follow `context`."""

    def forecast(self, context: list[int], rows: int, sampler: Sampler) -> np.ndarray:
        """[rows, vocabulary]: its distribution after each of the last `rows` tokens."""
