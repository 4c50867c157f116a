"""Whatever can guess the target's next token: one file for each kind."""

from typing import Protocol, runtime_checkable

import numpy as np

from distill.decode.sampling import Guess, Sampler


class Drafter(Protocol):
    """Between calls of `align`, each `context` that a drafter is given extends the one before."""

    def align(self, context: list[int], settled: int) -> None:
        """Forgets what is not in `context`, whose first `settled` tokens have not changed."""

    def read(self, context: list[int]) -> None:
        """Takes in a prompt, so that its cost can be told apart from drafting's."""

    def guess(self, context: list[int], sampler: Sampler) -> Guess | None:
        """At the token after `context`."""

    def distributions(self, context: list[int], rows: int, sampler: Sampler) -> np.ndarray:
        """[rows, vocabulary]: its distribution after each of the last `rows` tokens."""


@runtime_checkable
class NeuralDrafter(Drafter, Protocol):
    """One whose guesses and reading take time."""

    def backlog(self, context: list[int]) -> int:
        """How many tokens it must read before it can guess."""

    def skip_to_last(self, context: list[int], last: int) -> None:
        """Goes on from the `last` tokens, if that is less to read."""
