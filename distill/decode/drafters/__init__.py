"""A drafter guesses the target's next token. Medusa's is in its method's folder."""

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
        """Guesses the token after `context`."""

    def distributions(self, context: list[int], rows: int, sampler: Sampler) -> np.ndarray:
        """Gives its distribution after each of the last `rows` tokens, as [rows, vocabulary]."""


@runtime_checkable
class NeuralDrafter(Drafter, Protocol):
    """This drafter's guesses and reading take time."""

    def backlog(self, context: list[int]) -> int:
        """Says how many tokens it must read before it can guess. With none, the guess is free."""

    def skip_to_last(self, context: list[int], last: int) -> None:
        """Goes on from the `last` tokens, if that is less to read."""


class Stateless:
    """Gives these calls to a drafter that keeps no context of its own."""

    def align(self, context: list[int], settled: int) -> None:
        pass

    def backlog(self, context: list[int]) -> int:
        return 1

    def skip_to_last(self, context: list[int], last: int) -> None:
        pass

    def read(self, context: list[int]) -> None:
        pass


def guess_from(logits: np.ndarray, candidates: np.ndarray | None, sampler: Sampler) -> Guess | None:
    """Where only `candidates` have logits, it does not go through the rest."""
    if candidates is None:
        return sampler.guess(logits)
    ids = candidates[: candidates.searchsorted(len(logits))]
    return sampler.guess(logits[ids], ids) if len(ids) else None
