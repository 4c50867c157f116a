"""These records are what `run.json` holds: a run's settings, and what each stage did."""

from typing import Literal

from pydantic import Field

from distill.formats.plan import Plan
from distill.formats.record import Record

FORMAT = 3
WHOLE_HASHES = 3  # the first format that has them, of models and of the data's files
# The second stage initialises the draft by any method, and keeps its released name.
STAGES = ("generate", "prune", "train", "export", "eval")


class TrainSettings(Record):
    """This is the `[train]` table. What it leaves out is up to the method."""

    learning_rate: float | None = Field(
        default=None, gt=0, allow_inf_nan=False, description="a number above zero, like 0.002"
    )
    passes: float | None = Field(
        default=None, gt=0, le=1000, description="a number above zero, up to 1000"
    )
    batch_tokens: int | None = Field(
        default=None, ge=16, le=1 << 20, description="a whole number from 16 to 1048576"
    )
    length: int | None = Field(default=None, ge=16, description="a whole number, 16 or more")
    loss: Literal["kl", "ce", "gce"] | None = Field(default=None, description="kl, ce or gce")

    def length_within(self, context: int) -> int:
        return min(self.length or context, context)

    def over(self, others: "TrainSettings") -> "TrainSettings":
        """Takes what it leaves out from the `others`."""
        return others.model_copy(update=self.model_dump(exclude_none=True))


class Settings(Record):
    """Finished stages are reused only if these, and the fingerprints, are unchanged."""

    method: str
    size: int
    budget: float | None
    tokens: int | None
    quant: str
    seed: int
    accumulate: int | None
    thinking: bool | None
    text_weight: float | None = None
    language: str | None = None
    train: TrainSettings = Field(default_factory=TrainSettings)


class Fingerprints(Record):
    teacher: str
    target: str | None
    student: str | None
    data: str
    text: str | None = None  # the corpus


class StageResult(Record):
    seconds: float = 0


class Generated(StageResult):
    engine: str
    tokens: int
    tokens_per_second: float
    recorded_tokens: int = 0  # among the `tokens`
    reused_tokens: int = 0  # among them too, from earlier runs
    corpus_tokens: int = 0  # from a corpus
    writer_tokens: int = 0  # and from a smaller model, which the teacher scored


class Initialised(StageResult):
    layer_importance: list[float] = []  # noqa: RUF012
    spans: list[list[int]] = []  # noqa: RUF012
    copying_channels: list[int] | None = None
    own_vocabulary: bool = False  # The student keeps a donor's tokens.


class CurvePoint(Record):
    """Its figures are on the held-out text, except those on the audition's answers."""

    tokens: int
    agreement: float
    kl: float
    tokens_per_step: float | None = None  # from format 3, as is the rest
    audition_tokens: int | None = None
    audition_agreement: float | None = None
    audition_tokens_per_step: float | None = None


class Trained(StageResult):
    tokens: int
    agreement: float
    flops_per_second: float
    curve: list[CurvePoint]
    copying_gain: float | None = None
    kept: int | None = None  # the point of the curve whose weights were kept; from format 3
    # These are from format 3.
    steps: int = 0
    settings: TrainSettings | None = None  # as it trained, with the method's own filled in
    losses: list[list[float]] = []  # noqa: RUF012  # tokens, and the mean loss of some steps
    divergences: int = 0  # It went back to a checkpoint so many times.

    @property
    def kept_start(self) -> bool:
        if self.kept is not None:
            return self.kept == 0
        first = self.curve[0]
        best = max(self.curve, key=lambda point: (point.agreement, -point.kl))
        return best is first or self.agreement == first.agreement < best.agreement


class QuantTrial(Record):
    """The figures are left out where the target could not be loaded to measure them."""

    body: str | None = None
    head: str | None = None
    head_tokens: int = 0
    own_vocabulary: bool = False  # It is a donor, in its own tokens.
    start: bool = False  # It is the draft that the run started from, as that came.
    rounded: bool = False  # Its body is on the grids that were fitted for it.
    cost: float | None = None
    agreement: float | None = None
    speedup: float | None = None


class Rounding(StageResult):
    """Its KL is from the unrounded student, on held-out text. Its seconds are among export's."""

    kl: float


class Exported(StageResult, QuantTrial):
    types: dict[str, float]
    tried: list[QuantTrial] = []  # noqa: RUF012
    rounding: Rounding | None = None
    fastest: QuantTrial | None = None  # if that is not draft.gguf
    machine: str | None = None  # It was chosen by timings on this.


class Evaluated(StageResult):
    inputs: str


class Stages(Record):
    generate: Generated | None = None
    prune: Initialised | None = None
    train: Trained | None = None
    export: Exported | None = None
    eval: Evaluated | None = None

    @property
    def done(self) -> dict[str, StageResult]:
        return {name: result for name in STAGES if (result := getattr(self, name))}

    @property
    def seconds(self) -> float:
        return sum(result.seconds for result in self.done.values())


class EarlierRound(Record):
    """The run had got this far when it was given a larger budget."""

    seconds: float
    teacher_tokens: int
    trained_tokens: int
    agreement: float
    kept_start: bool = False
    steps: int = 0


class RunState(Record):
    format: int
    settings: Settings
    fingerprints: Fingerprints
    sources: str | None = None  # a fingerprint of the files of --data and --prompts
    cache_key: str  # The run's text is marked with this, which no upgrade changes.
    seconds: float
    stages: Stages
    plan: Plan | None
    held_out_rows: int
    rounds: list[EarlierRound]
    # These are fingerprints of the run's own files, by name, as a later stage read them.
    own_inputs: dict[str, str] = {}  # noqa: RUF012
    shared: str | None = None  # It last put a draft of this name in `share/`.
    divergences: int = 0  # Training failed so many times, and each halves the learning rate.

    @property
    def earlier_seconds(self) -> float:
        return sum(earlier.seconds for earlier in self.rounds)
