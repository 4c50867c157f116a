"""These are all that the engine says of an answer. Each protocol is a view of them."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from distill.decode.speculation import Speculation
from distill.engine.scoring import Scored


class Echo(NamedTuple):
    """The target read this token of the prompt. The first has no logits."""

    id: int
    logits: np.ndarray | None  # before it; valid until the next event
    scored: Scored | None


class Token(NamedTuple):
    id: int
    logits: np.ndarray  # that it was chosen from, or the best of those; valid until the next event


class Text(NamedTuple):
    """This follows its tokens, once it is whole characters and can't be the start of a stop."""

    text: str
    scores: Sequence[Scored]
    was_drafted: bool  # its last token
    tokens: int = 1


class End(NamedTuple):
    reason: Literal["stop", "length", "error"]
    counts: Speculation
    scores: Sequence[Scored] = ()  # of the last tokens, which are in no text
    error: Exception | None = None


Event = Echo | Token | Text | End
