"""These records are what `eval` and `run` report. docs/measuring.md defines their fields."""

from distill.formats.plan import Plan
from distill.formats.record import Record, ShapeSummary
from distill.formats.run import EarlierRound, Settings, Stages, Trained

FORMAT = 1


class Figures(Record):
    prompts: int
    agreement: float
    agreement_ci95: list[float]
    acceptance: float
    tokens_per_step: float
    tokens_per_second: float
    speedup: float
    speedup_ci95: list[float]
    identical: float | None


class Flip(Record):
    prompt: int
    position: int
    logit_gap: float


class RaceFigures(Figures):
    model_share: float
    prompt_seconds: float
    acceptance_by_position: list[float]
    flips: list[Flip]
    by_category: dict[str, Figures]


class BreakEven(Record):
    length: int
    acceptance: float
    agreement: float


class Training(Record):
    settings: Settings
    teacher_tokens: int
    result: Trained


class DraftReport(RaceFigures):
    name: str
    kind: str | None
    draft_max: int | None
    llama_server_estimate: float | None
    cost: float | None
    weight_bytes: int | None
    break_even: BreakEven | None
    commands: dict[str, str]
    training: Training | None = None  # if it was given to `eval` as a run's folder


class PlainFigures(Record):
    tokens_per_second: float
    tokens: int
    prompt_tokens: int
    prompt_seconds: float
    looping_answers: int


class MeasuredMachine(Record):
    cpu: str
    threads: int
    kernel: str | None
    gpu_layers: int
    verify: list[float] | None
    ceiling: float | None
    steal: float


class RunSummary(Record):
    folder: str
    name: str
    method: str
    teacher: ShapeSummary
    student: ShapeSummary
    seconds: float
    stages: Stages
    rounds: list[EarlierRound]
    plan: Plan
    prompts: str
    base_model: str | None = None  # the target on the hub, or the model that it was made from
    shared: str | None = None  # the draft's name in `share/`

    @property
    def warning(self) -> str | None:
        """Says so if the last training left the draft as it was."""
        if (exported := self.stages.export) and (exported.fastest or exported).start:
            return "This run's draft is its start, as that came: no trained one was faster."
        if not (self.stages.train and self.stages.train.kept_start):
            return None
        cause = "training did not clearly raise its agreement on held-out text"
        if all(earlier.kept_start for earlier in self.rounds):
            return f"This run's draft is its untrained start: {cause}."
        return f"This run's draft has the weights of an earlier budget: more {cause}."


class Gain(Record):
    """A run's draft is so many times as fast as its `start`, or the best that needs no run."""

    start: str
    prompts: int
    ratio: float
    ratio_ci95: list[float]
    agreement: float
    start_agreement: float


class Report(Record):
    format: int
    target: str
    prompts: int
    max_tokens: int
    temperature: float
    thinking: bool | None = None
    machine: MeasuredMachine
    plain: PlainFigures
    drafts: list[DraftReport]
    best: str | None
    leads: dict[str, list[float]]  # 95% intervals of the best draft's speed over each other's
    gain: Gain | None = None
    general_gain: Gain | None = None  # on the built-in prompts, if the others are the user's
    run: RunSummary | None = None


class Unfinished(Record):
    """A run that stops before it measures reports only this."""

    format: int
    run: RunSummary
