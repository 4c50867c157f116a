"""A conversation follows a script of given tokens and the teacher's turns, whoever writes it."""

import re
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from distill.formats.samples import ROW, Role, Sample, with_features
from distill.llamacpp import Model

_ENOUGH = 2048  # written tokens, after which nothing more is asked

_CHECKED = 32  # A turn is checked for a loop after each so many tokens.
_PHRASE = 4  # tokens
_WORN = 4  # Answers often give their code twice, and thinking a third time.
_LOOPING = 0.75  # of the phrases in two checks running


@dataclass(frozen=True)
class Write:
    """The teacher's turn ends at a stop or end token after `least` tokens, or else at `most`."""

    role: Role
    temperature: float
    most: int
    least: int = 0
    stops: frozenset[int] = frozenset()
    expects: str = ""  # The script goes on only if the turn's text has this pattern.
    looping: int = 0  # So many tokens of a loop are kept.


Ranks = Sequence[object] | np.ndarray  # has a row for each token
Parts = list[list[int] | Write]  # given tokens and the teacher's turns; they start with tokens


@dataclass(frozen=True)
class Script:
    parts: Parts
    length: int  # Its sample has no more rows.
    number: int = 0
    seed: int = 0
    keeps_features: bool = False


class Conversation:
    """An answer that loops, or is cut short, is the last."""

    def __init__(self, script: Script, teacher: Model) -> None:
        self.script = script
        self.tokens: list[int] = []
        self.written = 0
        self.rng = np.random.default_rng([script.seed, script.number])
        self.featured = 0  # So many of its tokens have their features.
        self._teacher = teacher
        self._parts = deque(script.parts)
        self._runs: list[tuple[range, Role, Ranks, Ranks]] = []
        self._features: list[np.ndarray] = []
        self._end = script.length
        self._next_turn()

    @property
    def finished(self) -> bool:
        return not self._parts or len(self.tokens) > self._end

    @property
    def turn(self) -> Write:
        turn = self._parts[0]
        assert isinstance(turn, Write)
        return turn

    @property
    def left(self) -> int:
        """Says how many more tokens this turn may have."""
        return min(self._start + self.turn.most, self._end + 1) - len(self.tokens)

    @property
    def owed(self) -> int:
        """Says how many tokens must come before an end token may."""
        return max(self._start + self.turn.least - len(self.tokens), 0)

    def draw(self, top: list[int], logprob: list[float]) -> int:
        """Uses the Gumbel-max trick."""
        scores = logprob + self.turn.temperature * self.rng.gumbel(size=len(top))
        if self.owed:
            scores[[token in self._teacher.end_tokens for token in top]] = -np.inf
        return top[scores.argmax()]

    def take(self, tokens: list[int], top: Ranks, logprob: Ranks) -> bool:
        """Takes tokens that the teacher wrote, up to the turn's end. Says whether that came."""
        turn, ends = self.turn, self._teacher.end_tokens
        tokens = tokens[: (left := self.left)]
        first = max(self.owed - 1, 0)
        closing = ends.intersection(tokens), turn.stops.intersection(tokens[first:])
        places = [*map(tokens.index, closing[0]), *(tokens.index(t, first) for t in closing[1])]
        count = min(places, default=len(tokens) - 1) + 1
        rows = range(len(self.tokens) - 1, len(self.tokens) - 1 + count)
        self._runs.append((rows, turn.role, top[:count], logprob[:count]))
        self.written += count
        self.tokens += tokens[: count - (tokens[count - 1] in ends)]  # The script ends the turn.
        if self._loops():
            self._end = min(self._fresh + turn.looping, self._checked - 1)
        elif places or count == left:
            self.end_turn(whole=bool(places))
        return self.finished or bool(places) or count == left

    def end_turn(self, *, whole: bool) -> None:
        turn = self.turn
        self._parts.popleft()
        is_last = turn.role == Role.ANSWER and (not whole or self.written >= _ENOUGH)
        if turn.expects and not is_last:
            is_last = not re.search(turn.expects, self._teacher.text(self.tokens[self._start :]))
        if is_last:
            self.end()
        self._next_turn()

    def end(self) -> None:
        self._parts.clear()

    def keep(self, position: int, features: np.ndarray) -> None:
        """These are of its tokens from `position` on. Those after a gap are of no use."""
        if position <= self.featured and len(new := features[self.featured - position :]):
            self._features.append(new.copy())
            self.featured += len(new)

    @property
    def features(self) -> np.ndarray:
        return np.concatenate(self._features)

    def sample(self) -> Sample:
        """Gives its rows, up to the last that the teacher wrote."""
        sample = np.zeros(self._runs[-1][0].stop if self._runs else 0, ROW)
        sample["token"] = self.tokens[: len(sample)]
        for rows, role, top, logprob in self._runs:
            own = sample[rows.start : rows.stop]
            own["role"], own["top"], own["logprob"] = role, top, logprob
        sample = sample[: max(np.flatnonzero(sample["role"][: self._end]), default=-1) + 1]
        if 0 < len(sample) <= self.featured:
            return with_features(sample, self.features[: len(sample)])
        return sample

    def _next_turn(self) -> None:
        while self._parts and isinstance(given := self._parts[0], list):
            self.tokens += given
            self._parts.popleft()
        self._start = self._checked = len(self.tokens)
        self._fresh = self._start + _CHECKED  # Up to here, the turn said something new.
        self._phrases: Counter[tuple[int, ...]] = Counter()
        self._worn = 0

    def _loops(self) -> bool:
        """It goes by phrases, since a loop may count, or vary a word."""
        while (end := self._checked + _CHECKED) <= len(self.tokens):
            recent = self.tokens[max(self._checked - _PHRASE + 1, 0) : end]
            phrases = list(zip(*(recent[n:] for n in range(_PHRASE)), strict=False))
            known = len(self._phrases)
            self._phrases.update(phrases)
            if len(self._phrases) - known >= _CHECKED / 2:
                self._fresh = end
            before, self._worn = self._worn, sum(self._phrases[p] >= _WORN for p in phrases)
            self._checked = end
            if before + self._worn >= 2 * _CHECKED * _LOOPING:
                return True
        return False
