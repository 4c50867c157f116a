"""Drafts with no model, from what followed the last few tokens when they were last seen."""

from typing import Literal, NamedTuple

import numpy as np

from distill.decode.drafters import Drafter
from distill.decode.sampling import Guess, Sampler, one_hot
from distill.llamacpp.contexts.passes import Passes, alone, ready

LONGEST_MATCH = 16
_WINDOW = 16384  # tokens searched, which bounds the cost of a step
_BREAK = chr(0x10FFFF)  # No token has this number, so it parts two answers.


class Match(NamedTuple):
    token: int
    length: int  # of the longest ending of the context that was seen before
    seen: int  # how often it was
    followed: int  # how often by this token
    source: Literal["context", "history", "prediction"] = "context"


class History:
    """Keeps the last `tokens` tokens of earlier answers, since a server is often asked alike."""

    def __init__(self, tokens: int) -> None:
        self._most = tokens
        self.text = ""

    def add(self, answer: list[int]) -> None:
        self.text = (self.text + "".join(map(chr, answer)) + _BREAK)[-self._most :]


class LookupDrafter(Drafter):
    """The context is kept as a string, a character a token, so searching it runs in C."""

    def __init__(self, target_vocab: int) -> None:
        self._vocab = target_vocab
        self._text = ""

    def align(self, context: list[int], settled: int) -> None:
        self._text = self._text[:settled]

    def _follow(self, context: list[int]) -> None:
        # Where an image is, llama-cpp-python's context holds any numbers at all.
        unread = context[len(self._text) :]
        vocab = self._vocab
        self._text += "".join([chr(token if 0 <= token < vocab else 0) for token in unread])

    def match(self, context: list[int], history: History | None = None) -> Match | None:
        """An earlier answer counts only where it matches further back than the context does."""
        self._follow(context)
        ending = self._text[-LONGEST_MATCH:]
        own = _longest_match(ending, self._text, max(len(context) - 1 - _WINDOW, 0), 1)
        if not history:
            return own
        earlier = _longest_match(ending, history.text, 0, own.length + 1 if own else 1)
        if earlier and earlier.token < self._vocab:
            return earlier._replace(source="history")
        return own

    def is_in_a_copy(self, context: list[int]) -> bool:
        """Says whether its ending, at the longest that we match, has stood before."""
        self._follow(context)
        start = max(len(context) - 1 - _WINDOW, 0)
        return self._text.rfind(self._text[-LONGEST_MATCH:], start, -1) >= 0

    def guess(self, context: list[int], sampler: Sampler) -> Passes[Guess | None]:
        match = self.match(context)
        return ready(Guess({match.token: 1.0}) if match and match.length > 1 else None)

    def distributions(self, context: list[int], rows: int, sampler: Sampler) -> np.ndarray:
        self.align(context, len(context) - rows)
        ends = range(len(context) - rows + 1, len(context) + 1)
        guesses = (alone(self.guess(context[:end], sampler)) for end in ends)
        return one_hot(np.array([guess.token if guess else -1 for guess in guesses]), self._vocab)


def _longest_match(ending: str, text: str, start: int, shortest: int) -> Match | None:
    """Finds the longest end of `ending` that something follows in `text`, where it last stands."""
    length = shortest - 1
    end = len(text) - 1
    while length < len(ending) and (at := text.rfind(ending[-length - 1 :], start, end)) >= 0:
        length += 1
        end = at + length
    if length < shortest:
        return None
    found = ending[-length:]
    follower = text[end]
    seen = text.count(found, start, -1)
    return Match(ord(follower), length, seen, text.count(found + follower, start))
