"""These records are what `distill plan` gives. docs/commands.md defines their fields."""

from distill.formats.record import Record, ShapeSummary

FORMAT = 1
OFF_THE_SHELF = "off the shelf"
MARGIN = 1.02  # Speed-ups that are closer than this are a tie.


class StageNeeds(Record):
    stage: str
    memory_bytes: int
    gpu_bytes: int
    disk_bytes: int
    tokens: int
    seconds: float
    basis: str
    how: str = ""  # This says what the time rests on.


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
    too_small: bool = False  # Nothing fits it, so nothing was timed.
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
    writer: str | None = None  # This smaller model writes the text, and the teacher scores it.
    proposed_budget: float | None = None  # The run was given no size, and 30 minutes won't do.
    rounded: bool = False  # The student is fitted to its grids.
    rounding_share: float = 0  # of a budget
    auditioned: list[str] = []  # noqa: RUF012

    @property
    def ready(self) -> list[Prediction]:
        return [row for row in self.candidates if row.method == OFF_THE_SHELF]

    @property
    def gains(self) -> bool:
        """Says whether a run should beat lookup, and keep up with what needs no training."""
        rivals = (row.speedup / MARGIN for row in self.ready)
        return self.speedup >= max([MARGIN * self.lookup_speedup, *rivals])
