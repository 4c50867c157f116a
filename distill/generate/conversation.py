"""A conversation follows a script of given tokens and the teacher's turns, and fills rows."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from distill.formats.cache import Role, Sample


@dataclass(frozen=True)
class Write:
    """The teacher's turn ends at a stop or end token after `least` tokens, or else at `most`."""

    role: Role
    temperature: float
    most: int
    least: int = 0
    stops: frozenset[int] = frozenset()


Script = list[list[int] | Write]  # given tokens and the teacher's turns; it starts with tokens


class Conversation:
    def __init__(self, script: Script, length: int, row: np.dtype) -> None:
        self.parts = deque(script)
        self.length = length
        self.rows = np.zeros(length, row)
        self.fed = self.written = 0
        self.unfed: list[int] = []
        self._take_given()

    def feed(self, count: int) -> list[int]:
        tokens = self.unfed[:count]
        self.unfed = self.unfed[count:]
        self.rows["token"][self.fed : self.fed + count] = tokens
        self.fed += count
        return tokens

    @property
    def turn(self) -> Write:
        turn = self.parts[0]
        assert isinstance(turn, Write)
        return turn

    def draw(
        self, top: np.ndarray, logprob: np.ndarray, noise: np.ndarray, ends: frozenset[int]
    ) -> int:
        scores = logprob + self.turn.temperature * noise  # the Gumbel-max trick
        if self.written < self.turn.least:
            scores[[token in ends for token in top.tolist()]] = -np.inf
        return int(top[np.argmax(scores)])

    def write(self, token: int, top: np.ndarray, logprob: np.ndarray, ends: frozenset[int]) -> None:
        turn = self.turn
        row = self.rows[self.fed - 1]
        row["role"] = turn.role
        row["top"] = top
        row["logprob"] = logprob
        self.written += 1
        if token not in ends:
            self.unfed.append(token)
        stopped = self.written >= turn.least and token in turn.stops
        if token in ends or stopped or self.written >= turn.most:
            self.end_turn()

    def end_turn(self) -> None:
        self.parts.popleft()
        self.written = 0
        self._take_given()

    @property
    def finished(self) -> bool:
        return not self.parts or self.fed >= self.length

    def sample(self) -> Sample:
        written = np.flatnonzero(self.rows["role"])
        return self.rows[: written[-1] + 1 if written.size else 0]

    def _take_given(self) -> None:
        while self.parts and isinstance(given := self.parts[0], list):
            self.unfed += given
            self.parts.popleft()
