"""These records are what `run.json` holds: a run's settings, and what each stage did."""

from distill.formats.plan import Plan
from distill.formats.record import Record

FORMAT = 3
# The second stage initialises the draft by any method, and keeps its released name.
STAGES = ("generate", "prune", "train", "export", "eval")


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


class Fingerprints(Record):
    teacher: str
    target: str | None
    student: str | None
    data: str


class StageResult(Record):
    seconds: float = 0


class Refills(Record):
    """The text did not fit the cache, so the rest is written in parts, between training."""

    wanted: int  # tokens for this budget, with the cache's
    earlier: int  # tokens that earlier budgets wrote beyond the cache
    scripts: int  # The teacher was given so many before the current part.
    # These count what has been trained on.
    parts: int = 0
    tokens: int = 0
    rows: int = 0


class Generated(StageResult):
    engine: str
    tokens: int
    tokens_per_second: float
    recorded_tokens: int = 0  # among the `tokens`
    filled: bool = False  # The cache had no room for more.
    refills: Refills | None = None
    later_tokens: int = 0  # beyond the `tokens`
    scripts: int = 0  # with refills, how many the teacher has been given in all

    @property
    def all_tokens(self) -> int:
        return self.tokens + self.later_tokens


class Initialised(StageResult):
    layer_importance: list[float] = []  # noqa: RUF012
    spans: list[list[int]] = []  # noqa: RUF012
    copying_channels: list[int] | None = None
    own_vocabulary: bool = False  # The student keeps a donor's tokens.


class CurvePoint(Record):
    tokens: int
    agreement: float
    kl: float


class Trained(StageResult):
    tokens: int
    agreement: float
    flops_per_second: float
    curve: list[CurvePoint]
    copying_gain: float | None = None
    kept: int | None = None  # the point of the curve whose weights were kept; from format 3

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
    rounded: bool = False  # Its body is on the grids that were fitted for it.
    cost: float | None = None
    agreement: float | None = None
    speedup: float | None = None


class Rounding(StageResult):
    """Its KLs are from the unrounded student, on held-out text. Its seconds are among export's."""

    tokens: int
    kl_before_tuning: float
    kl: float


class Exported(StageResult, QuantTrial):
    types: dict[str, float]
    tried: list[QuantTrial] = []  # noqa: RUF012
    rounding: Rounding | None = None
    fastest: QuantTrial | None = None  # if that is not draft.gguf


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
    scripts: int = 0
    kept_start: bool = False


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
    divergences: int = 0  # Each halves the learning rate.

    @property
    def earlier_seconds(self) -> float:
        return sum(earlier.seconds for earlier in self.rounds)
