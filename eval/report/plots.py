"""Lays out the report's SVG plots. The page's template draws them, and escapes the labels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

WIDTH = 520
HEIGHT = 250
LEFT = 48
RIGHT = 505
TOP = 12
BOTTOM = 208
MOST_DOTS = 30  # A line of more points has none marked.

Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Axis:
    ticks: list[float]
    start: float
    end: float

    @classmethod
    def covering(
        cls, low: float, high: float, start: float, end: float, least_step: float = 0
    ) -> "Axis":
        rough = max((high - low) / 5, least_step) or 1
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        first = math.floor(low / step)
        last = max(math.ceil(high / step), first + 1)
        return cls([round(i * step, 10) for i in range(first, last + 1)], start, end)

    def __call__(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + min(max(share, 0), 1) * (self.end - self.start), 1)


@dataclass(frozen=True)
class Plot:
    series: Mapping[str, Points]
    x: Axis
    y: Axis

    @classmethod
    def of(
        cls, series: Mapping[str, Points], margin: float = 0, *, from_zero: bool = True
    ) -> "Plot":
        """`margin` leaves room for bars."""
        xs, ys = zip(*(point for points in series.values() for point in points), strict=True)
        x = Axis.covering(min(xs), max(xs), LEFT + margin, RIGHT - margin, least_step=1)
        return cls(series, x, Axis.covering(0 if from_zero else min(ys), max(ys), BOTTOM, TOP))
