"""A request says all that the engine needs to know of one answer."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from distill.decode.sampling import Sampler
from distill.llamacpp.contexts.layout import WIDEST


@dataclass(frozen=True, eq=False)
class Request:
    prompt: list[int]
    sampler: Sampler  # It follows any grammar, and serves only this answer.
    max_tokens: int
    ends: frozenset[int] = frozenset()  # These tokens end the answer.
    spell: Callable[[int], bytes] | None = None  # It is given each token once. None makes no text.
    stops: tuple[str, ...] = ()
    cut: Callable[[bytearray], int | None] | None = None  # It may say where the text is to end.
    prediction: Sequence[int] = ()  # The client expects much of this in the answer.
    draft_max: int | None = None  # None follows the measured speed.
    is_seeded: bool = False
    logprobs: int | None = None  # Each token is scored, with so many alternatives.
    echo: bool = False  # The prompt's tokens are events too, so none of it is reused.
    shows_logits: bool = False  # Each token comes with all of its logits.
    # Only texts of the same scope are reused, and only in long pieces. None may reuse anything.
    scope: Hashable = None
    keeps: bool = True  # Its text stays for later requests of its scope.
    logits: np.ndarray | None = None  # These followed the prompt, which the one slot holds already.
    # It is told a position, and which rows of the target's last pass stand from there on.
    watch: Callable[[int, slice], None] | None = None

    @property
    def best_tokens(self) -> int:
        """Says how many of each row's best tokens are enough for it, or 0 if it needs all."""
        is_scored = self.logprobs is not None or self.echo or self.shows_logits
        return 0 if is_scored or (self.draft_max or 0) >= WIDEST else self.sampler.best_tokens
