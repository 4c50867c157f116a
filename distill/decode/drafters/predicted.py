"""Drafts from the text that a client predicts, and finds its place there again after an edit."""

from collections.abc import Sequence

from distill.decode.drafters.lookup import LONGEST_MATCH, Match

_LONGEST_RUN = 128  # A run is no surer for being longer than this.
_AT_THE_START = 4  # The answer's start counts as a match of so many tokens.


class Prediction:
    """Follows one answer, which starts after so many tokens. A token is kept as a character."""

    def __init__(self, tokens: Sequence[int], start: int) -> None:
        self._text = "".join(map(chr, tokens))
        self._start = start
        # After each of the answer's tokens: the next place, the run that leads there, and the last
        # place that a long run had reached.
        self._places = [(0, _AT_THE_START, 0)]

    def align(self, settled: int) -> None:
        del self._places[max(settled - self._start, 0) + 1 :]

    def match(self, context: list[int]) -> Match | None:
        while (end := self._start + len(self._places)) <= len(context):
            self._places.append(self._after(context[max(end - LONGEST_MATCH, self._start) : end]))
        place, run, _ = self._places[len(context) - self._start]
        if not run or place >= len(self._text):
            return None
        return Match(ord(self._text[place]), min(run, _LONGEST_RUN), 1, 1, "prediction")

    def _after(self, ending: list[int]) -> tuple[int, int, int]:
        place, run, sure = self._places[-1]
        if run >= _AT_THE_START and self._text[place : place + 1] == chr(ending[-1]):
            return place + 1, run + 1, place + 1 if run >= LONGEST_MATCH else sure
        # An edit seldom moves far, so of equal matches the next one is taken.
        text = "".join(map(chr, ending))
        place = run = 0
        for length in range(1, len(text) + 1):
            ahead = self._text.find(text[-length:], max(sure - length, 0))
            if (at := ahead if ahead >= 0 else self._text.rfind(text[-length:])) < 0:
                break
            place, run = at + length, length
        return place, run, sure
