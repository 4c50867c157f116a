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


class TextScore(Score):
    tokens: int
    perplexity_ci95: list[float]
    kl_ci95: list[float]
    agreement_ci95: list[float]


class Sheet(Record):
    """Holds what one model's GGUF was measured to do."""

    quant: str
    bytes: int
    parameters: int
    tokens_per_second: float
    prompt_tokens_per_second: float
    texts: dict[str, TextScore]  # by kind, and last for "all"
    tasks: dict[str, list[int]]  # by kind: how many were right, and of how many
    answers: list[str]  # to the comparison's prompts


class Comparison(Record):
    machine: str
    prompts: list[str]
    teacher: Sheet
    cut: Sheet
    rival: Sheet | None  # the whole teacher at a smaller quantisation, if any is that small


class Thinning(Record):
    before: int
    after: int
    kept: dict[str, list[int]]  # by the teacher's layer
    ranking: str  # This chose them.
    kl: dict[str, float]  # of each ranking that was tried, on held-out text
    usage: dict[
        str, list[list[float]]
    ]  # Each expert's tokens, and its outputs' sizes and energies.


class Candidate(Record):
    """This is one cut of the size that was asked for."""

    layers: int
    experts: int
    kl: float


class Analysis(Record):
    format: int
    out: str | None
    teacher: ShapeSummary
    layer_importance: list[float]
    layer_kl: list[float]  # without each layer alone
    block_size: int | None
    block_kl: list[float]  # without `block_size` adjacent layers, by the first of them
    expert_use: list[list[float]] | None = None  # each one's share of its layer's gated output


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
    name: str | None = None  # of the teacher, as it was given
    experts: Thinning | None = None
    candidates: list[Candidate] | None = None  # the best first
    comparison: Comparison | None = None
    command: str | None = None  # It runs the result.
    page: str | None = None
