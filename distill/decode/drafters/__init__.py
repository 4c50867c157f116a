"""A drafter guesses the next token of one sequence. A head's is in its method's folder.

It yields the passes that it needs, so that those of several sequences run as one batch.
"""

from abc import ABC, abstractmethod

import numpy as np

from distill.decode.sampling import Guess, Sampler
from distill.llamacpp.contexts.passes import Output, Passes, ready


class Drafter(ABC):
    """Between calls of `align`, each `context` that a drafter is given extends the one before.

    These defaults suit one that keeps no context of its own.
    """

    in_blocks = False  # One pass gives several guesses.

    def align(self, context: list[int], settled: int) -> None:  # noqa: B027
        """Forgets what is not in `context`, whose first `settled` tokens have not changed."""

    def backlog(self, context: list[int]) -> int:
        """Says how many tokens it must read before it can guess. With none, the guess is free."""
        return 1

    def skip_to_last(self, context: list[int], last: int) -> None:  # noqa: B027
        """Goes on from the `last` tokens, if that is less to read."""

    def draft_at_most(self, length: int) -> None:  # noqa: B027
        """No more guesses than this will be asked for in a step."""

    def read(self, context: list[int]) -> Passes[None]:
        """Takes in a prompt, or its start, so that the cost can be told apart from drafting's."""
        return ready(None)

    @abstractmethod
    def guess(self, context: list[int], sampler: Sampler) -> Passes[Guess | None]:
        """Guesses the token after `context`."""

    @abstractmethod
    def distributions(self, context: list[int], rows: int, sampler: Sampler) -> np.ndarray:
        """Gives its distribution after each of the last `rows` tokens, as [rows, vocabulary]."""


def guess_from(output: Output, vocab_size: int, sampler: Sampler) -> Guess | None:
    """Guesses from the last row. Where few tokens have logits, it does not go through the rest."""
    if output.candidates is None:
        return sampler.guess(output.logits[-1, :vocab_size])
    logits, tokens = output.logits[-1], output.candidates[-1]
    if max(tokens.tolist()) >= vocab_size:
        logits, tokens = logits[tokens < vocab_size], tokens[tokens < vocab_size]
    return sampler.guess(logits, tokens) if len(tokens) else None
