"""These records are what `distill prune` reports, and what `prune.json` holds."""

import math

from distill.formats.record import Record, ShapeSummary
from distill.formats.run import Trained

FORMAT = 1

_WORST = 50.0  # nats; a model that gives no finite loss is scored so


class Score(Record):
    perplexity: float
    kl: float  # from the teacher's distribution, in nats
    agreement: float  # on the likeliest token

    @classmethod
    def of(cls, loss: float, kl: float, agreement: float) -> "Score":
        loss, kl = (min(max(x, 0), _WORST) if math.isfinite(x) else _WORST for x in (loss, kl))
        return cls(perplexity=math.exp(loss), kl=kl, agreement=agreement)


class Analysis(Record):
    format: int
    out: str | None
    teacher: ShapeSummary
    layer_importance: list[float]
    layer_kl: list[float]  # without each layer alone
    block_size: int | None
    block_kl: list[float]  # without `block_size` adjacent layers, by the first of them


class Pruned(Record):
    format: int
    out: str
    teacher: ShapeSummary
    student: ShapeSummary
    layer_importance: list[float]
    spans: list[list[int]]
    copying_channels: list[int] | None
    repair: str  # "none", "bridged" or "refitted"
    dropped: list[int]  # The student has no part of these layers.
    plain_dropped: list[int]
    text: str | None  # None stands for our own passages.
    scored_tokens: int
    scores: dict[str, Score]  # "teacher", "plain", and perhaps "repaired" and "distilled"
    perplexity: dict[str, float]
    trained_tokens: int
    warnings: list[str]
    training: Trained | None = None
