"""Keeps the server's answers for `distill run --data`, within a limit on their size."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from distill.engine.scoring import Scored
from distill.formats.recording import Exchange, Recording, Turns
from distill.formats.samples import ROW, Role
from distill.util.progress import note


class Recorder:
    """The oldest answers make room for new ones. Files are written beside the decoder's thread."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._most_bytes = recording.limit
        self._kept = deque((path, path.stat().st_size) for path in recording.files())
        self._bytes = sum(size for _, size in self._kept)
        self._number = int(self._kept[-1][0].stem) if self._kept else 0
        self._failing = False
        self._writer = ThreadPoolExecutor(1, "recorder")
        self._make_room()

    def keep(self, messages: Turns, tools: Turns, prompt: list[int], scores: list[Scored]) -> None:
        before = [prompt[-1], *(score.token for score in scores)]
        rows = [
            (t, Role.ANSWER, s.top, s.top_logprobs) for t, s in zip(before, scores, strict=False)
        ]
        exchange = Exchange(messages, np.array(prompt, np.int32), np.array(rows, ROW), tools)
        self._writer.submit(self._keep, exchange)

    def close(self) -> None:
        self._writer.shutdown()

    def _keep(self, exchange: Exchange) -> None:
        """A full disk must not stop the server."""
        try:
            self._number += 1
            path: Path = self._recording.write(self._number, exchange)
            if (size := path.stat().st_size) > self._most_bytes:  # It would push out all others.
                path.unlink()
                raise OSError("an answer is larger than --record-limit")
            self._kept.append((path, size))
            self._bytes += size
            self._make_room()
            self._failing = False
        except OSError as error:
            if not self._failing:
                note(f"warning: answers are not being recorded: {error}")
            self._failing = True

    def _make_room(self) -> None:
        while self._bytes > self._most_bytes:
            path, size = self._kept.popleft()
            path.unlink(missing_ok=True)
            self._bytes -= size
