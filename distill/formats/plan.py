"""These records are what `distill plan` gives. docs/commands.md defines their fields."""

from distill.formats.record import Record, ShapeSummary

FORMAT = 1


class StageNeeds(Record):
    stage: str
    memory_bytes: int
    gpu_bytes: int
    disk_bytes: int
    tokens: int
    seconds: float
    basis: str


class Needs(Record):
    """A run needs this much. The `reasons` say why it does not fit the machine."""

    teacher_tokens: int
    generate_until: float | None
    cache_bytes: int
    cache_limit_bytes: int
    memory_bytes: int
    gpu_bytes: int
    disk_bytes: int
    stages: list[StageNeeds]
    reasons: list[str]


class Prediction(Record):
    method: str
    source: str
    student: ShapeSummary
    quant: str
    cost: float
    agreement: float
    draft_length: int
    speedup: float


class RunPrediction(Needs, Prediction):
    """Unlike an off-the-shelf draft, this one has to be made."""


class PlannedMachine(Record):
    cpu: str
    measured: bool
    workers: int
    plain_tokens_per_second: float
    verify: list[float]
    ceiling: float


class Plan(RunPrediction):
    """Its top level describes the winner among the `candidates`."""

    format: int
    name: str
    fits: bool
    ways_out: list[str]
    teacher: ShapeSummary
    seconds: float
    tokens_per_second: float
    lookup_speedup: float
    machine: PlannedMachine
    candidates: list[RunPrediction | Prediction]
    why: list[str]
