"""Keeps `metrics.jsonl`, which has one line for each step. A check joins the line of its step."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from distill.formats.rundir import LOGS, METRICS
from distill.train.trackers import Trackers
from distill.util.files import atomic

Line = dict[str, float]

_PLOTTED = 100  # points


@dataclass
class Metrics:
    """Earlier rounds took so many steps and tokens, and its counts go on from theirs."""

    folder: Path
    title: str = "train"
    tracker_names: Sequence[str] = ()
    earlier_steps: int = 0
    earlier_tokens: int = 0

    def __post_init__(self) -> None:
        self.path = self.folder / METRICS
        self._trackers = Trackers(self.tracker_names, self.folder / LOGS, self.title)

    def rewind(self, step: int, settings: Mapping[str, Any]) -> None:
        """Drops what came after a checkpoint at this `step`, since that will be done again."""
        step += self.earlier_steps
        first_lost = step + 1 if step else 0
        with atomic(self.path) as scratch, scratch.open("w") as file:
            for line in takewhile(lambda line: line["step"] < first_lost, self._lines()):
                print(json.dumps(line), file=file)
        self._trackers.start(first_lost, settings)

    def add(self, lines: Sequence[Line], *, sync: bool = False) -> None:
        """With `sync`, all that it has will outlast a power cut, as a checkpoint does."""
        with self.path.open("a") as file:
            for line in lines:
                if self.earlier_steps and not line["step"]:
                    continue  # The last round's end has that line.
                step = int(line["step"]) + self.earlier_steps
                line = line | {"step": step, "tokens": line["tokens"] + self.earlier_tokens}
                finite = {name: value for name, value in line.items() if math.isfinite(value)}
                print(json.dumps(dict.fromkeys(line) | finite), file=file)
                self._trackers.log(step, {n: v for n, v in finite.items() if n != "step"})
            if sync:
                file.flush()
                os.fsync(file.fileno())

    def close(self) -> None:
        self._trackers.finish()

    def losses(self) -> list[list[float]]:
        """Gives this round's tokens and losses, averaged down to what a plot can show."""
        own = (line for line in self._lines() if line["step"] > self.earlier_steps)
        points = [(line["tokens"] - self.earlier_tokens, line["loss"]) for line in own]
        parts = np.array_split(points, min(len(points), _PLOTTED)) if points else []
        return [[float(part[-1, 0]), round(float(part[:, 1].mean()), 4)] for part in parts]

    def _lines(self) -> Iterator[Line]:
        """A line that a crash cut short, or that is not ours, is left out."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            for text in file:
                with suppress(ValueError, KeyError, TypeError):
                    line = json.loads(text)
                    if math.isfinite(
                        line["step"] + line["tokens"] + (line["step"] and line["loss"])
                    ):
                        yield line
