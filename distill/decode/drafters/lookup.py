"""Drafts with no model, from what followed the last few tokens when they were last seen."""

from typing import NamedTuple

import numpy as np

from distill.decode.sampling import Guess, Sampler, one_hot

_LONGEST = 16
_WINDOW = 16384  # tokens searched, which bounds the cost of a step


class Match(NamedTuple):
    token: int
    length: int  # of the longest ending of the context that was seen before
    seen: int  # how often it was
    followed: int  # how often by this token


class LookupDrafter:
    """The context is kept as a string, a character a token, so searching it runs in C."""

    def __init__(self, target_vocab: int) -> None:
        self._vocab = target_vocab
        self._text = ""

    def align(self, context: list[int], settled: int) -> None:
        self._text = self._text[:settled]

    def read(self, context: list[int]) -> None:
        # Where an image is, llama-cpp-python's context holds any numbers at all.
        unread = context[len(self._text) :]
        vocab = self._vocab
        self._text += "".join([chr(token if 0 <= token < vocab else 0) for token in unread])

    def match(self, context: list[int]) -> Match | None:
        self.read(context)
        text = self._text
        length = 0
        end = len(context) - 1
        start = max(end - _WINDOW, 0)
        while length < _LONGEST and (at := text.rfind(text[-length - 1 :], start, end)) >= 0:
            length += 1
            end = at + length
        if not length:
            return None
        ending = text[-length:]
        follower = text[end]
        seen = text.count(ending, start, -1)
        followed = text.count(ending + follower, start)
        return Match(ord(follower), length, seen, followed)

    def guess(self, context: list[int], sampler: Sampler) -> Guess | None:
        match = self.match(context)
        return Guess({match.token: 1.0}) if match and match.length > 1 else None

    def distributions(self, context: list[int], rows: int, sampler: Sampler) -> np.ndarray:
        self.align(context, len(context) - rows)
        ends = range(len(context) - rows + 1, len(context) + 1)
        guesses = (self.guess(context[:end], sampler) for end in ends)
        return one_hot(np.array([guess.token if guess else -1 for guess in guesses]), self._vocab)
