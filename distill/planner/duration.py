"""Estimates how long each stage of a run takes, and how many tokens it gets through."""

from dataclasses import dataclass

from distill.decode.timing import Timings
from distill.families.shape import Shape
from distill.formats.quant import Q8_0, Quant
from distill.formats.samples import ROW
from distill.generate import capacity
from distill.methods.method import Candidate
from distill.planner.config import RunConfig
from distill.planner.dummy_model import weights_read
from distill.planner.hardware import Hardware
from distill.planner.quant_options import can_round, quant_options
from distill.planner.space import sequences_at_once, target_bytes
from distill.util.budget import MOST_PASSES, measuring_seconds

MEASURED = "measured"
ESTIMATED = "estimated"
BUDGET = "budget"

# Seconds for a weight, on one core: to read it as float32, to write it as F16, and to quantise it.
_READING = 3e-9
_WRITING = 8e-9
_QUANTISING = 15e-9
_K_QUANTISING = 180e-9  # which searches for its scales
_FITTING = 150e-9  # to two grids
_RANKING = 5e-8  # seconds for each logit of a written token, on one core
_OF_PEAK = 0.5  # Real work gets this share of a CPU's matmul rate.
_OF_A_GPUS_PEAK = 0.3
_READ = 1.15  # tokens for each that it writes. An opening that is shared is read once.
_GIVEN = 1.35  # tokens of text for each that the teacher writes
_ROWS = 1.5  # on disk, which errs on the safe side
_DISK_RATE = 1e9  # bytes a second
_MOST_STATES = 1 << 40  # bytes
_ROUNDED = 4000, 24_000  # Rounding takes as long as training on between so many tokens.
_MOST_ROUNDING = 0.25  # of a budget
_SHARED = 0.8  # Generating and training have about this much of a budget.
_LEAST_WRITTEN = 1000
_LEAST_STEPS = 200
_ANSWER = 96  # tokens
_PROMPT = 80  # tokens
_LOADING = 5  # seconds, in any stage


@dataclass(frozen=True)
class Duration:
    seconds: float
    tokens: int = 0
    basis: str = ESTIMATED  # or from a rate that was timed here, or a share of the budget


@dataclass(frozen=True)
class Schedule:
    config: RunConfig
    hardware: Hardware
    candidate: Candidate
    timings: Timings
    reading_rate: float  # the target's tokens a second, in a large batch

    @property
    def generate_until(self) -> float:
        """This share of the budget grows where training would pass over the text too often."""
        usual = self.candidate.method.generate_until
        if self.config.teacher_url:  # whose speed is not known
            return usual
        writing = self._writing(10**9)
        passes = self.config.train.passes or MOST_PASSES
        return max(usual, _SHARED * writing / (writing + passes * _GIVEN * self._training))

    @property
    def rounded(self) -> bool:
        """A short budget has no time to fit the student to its grids."""
        budget = self.config.seconds
        in_time = not budget or self._rounding(_ROUNDED[0]) < _MOST_ROUNDING * budget
        return in_time and can_round(self.candidate, self.config.quant)

    @property
    def rounding_share(self) -> float:
        if not (self.rounded and (budget := self.config.seconds)):
            return 0
        return min(1.5 * self._rounding(_ROUNDED[0]) / budget, _MOST_ROUNDING)

    def stages(self) -> dict[str, Duration]:
        config = self.config
        timed = ESTIMATED if self.hardware.described else MEASURED
        convert = Duration(self._converting(config.teacher.shape, Q8_0) if config.converts else 0)
        budget = config.seconds or 0
        allowed = max(self.generate_until * budget - convert.seconds, 0)
        tokens = config.tokens or max(round(allowed / self._writing(10**9)), _LEAST_WRITTEN)
        tokens = config.tokens or max(tokens, config.reused_tokens)
        new = max(tokens - config.reused_tokens, 0)
        scored = config.text_weight * new
        writing = scored / self.reading_rate + (new - scored) * self._writing(new)
        writing += _LOADING if config.tokens else 0
        passes = self._passes
        training = self._training + self.readings(tokens) / passes / self.reading_rate
        generate = Duration(writing, tokens, ESTIMATED if config.teacher_url else timed)
        prune = self._initialise(tokens)
        export = self._export()
        steps = config.measured_prompts * (3 + bool(config.sibling or config.donors)) * self._round
        if config.tokens:
            rounding = self.rounded * self._rounding(min(tokens, _ROUNDED[1]))
            trained = round(passes * _GIVEN * tokens)
            train = Duration(_LOADING + trained * training, trained)
            measure = Duration(_LOADING + steps * self.timings.step, basis=timed)
        else:
            kept = measuring_seconds(budget, self.timings.step, donors=bool(config.donors))
            rounding = self.rounding_share * budget
            left = max(budget - kept - rounding - convert.seconds - writing - prune.seconds, 0)
            if config.train.passes:
                left = min(left, passes * _GIVEN * tokens * training)
            train = Duration(left, round(left / training), BUDGET)
            least = _LEAST_STEPS * self.timings.step
            most = _LOADING + steps * self.timings.step
            measure = Duration(min(max(kept - export.seconds, least), most), basis=BUDGET)
        return {
            "convert": convert,
            "generate": generate,
            "prune": prune,
            "train": train,
            "export": Duration(export.seconds + rounding),
            "eval": measure,
        }

    def text_bytes(self, tokens: int) -> int:
        """Given tokens take rows too. An earlier run's are linked, not copied."""
        return round(_ROWS * max(tokens - self.config.reused_tokens, 0) * ROW.itemsize)

    def states_bytes(self, tokens: int) -> int:
        return round(_ROWS * tokens * 2 * self.candidate.features)

    @property
    def states_limit(self) -> int:
        """A head's states are kept in a third of the disk, unless the teacher gives them sooner."""
        if not 0 < 2 * self.candidate.features * self.reading_rate <= _DISK_RATE:
            return 0
        return (
            _MOST_STATES
            if self.hardware.disk is None
            else min(self.hardware.disk // 3, _MOST_STATES)
        )

    def readings(self, tokens: int) -> float:
        """Says how many times the teacher reads the text for its states, as a head trains."""
        if not self.candidate.features:
            return 0
        kept = min(self.states_limit / self.states_bytes(tokens), 1)
        given = 1 if self.config.teacher_url else min(self.config.reused_tokens / tokens, 1)
        return kept * given + (1 - kept) * self._passes

    @property
    def _passes(self) -> float:
        return self.config.train.passes or self.candidate.method.passes

    def _writing(self, tokens: int) -> float:
        """Gives the seconds for a token. Each step reads the weights once, for all of the batch."""
        teacher = self.config.teacher.shape
        hardware = self.hardware
        room = hardware.processor.memory or hardware.memory or 0
        at_once = sequences_at_once(self.config, hardware)
        at_once = min(at_once, capacity.needed(tokens))
        ranking = _RANKING * teacher.vocab / hardware.threads
        copies = hardware.workers if hardware.gpus and capacity.suits_torch(teacher, room) else 1
        # Each token also reads its own conversation's keys and values.
        cache = capacity.cache_bytes(teacher, capacity.Batch(1, capacity.typically_written(tokens)))
        reading = self.timings.step * (1 / at_once + cache / target_bytes(self.config))
        return (_READ / self.reading_rate + reading + ranking) / copies

    def _initialise(self, written: int) -> Duration:
        work = self.candidate.method.work(self.candidate, written)
        files = _READING * work.weights_read + _WRITING * self.candidate.shape.parameters
        exact = work.exact_flops / _OF_PEAK / self.hardware.processor.exact_flops
        return Duration(_LOADING + files + work.flops / self._flops + exact, work.tokens)

    def _export(self) -> Duration:
        student = self.candidate.shape
        options = quant_options(
            self.candidate, self.config.quant, self.hardware.memory, self.rounded
        )
        judging = 3000 / self.reading_rate * weights_read(student)
        judging /= weights_read(self.config.teacher.shape)
        timing = 100 * self.timings.step if self.config.loads_target else 0
        return Duration(sum(self._converting(student, o.body) + judging for o in options) + timing)

    def _converting(self, shape: Shape, quant: Quant) -> float:
        quantising = _K_QUANTISING if quant.is_k_quant else _QUANTISING
        each = _READING + _WRITING + quantising / self.hardware.threads
        return 2 + each * shape.parameters

    def _rounding(self, tokens: int) -> float:
        return tokens * self._training + _FITTING * self.candidate.shape.parameters

    @property
    def _round(self) -> float:
        """Gives the time of a prompt and its answer, in plain steps."""
        return _ANSWER + _PROMPT / self.reading_rate / self.timings.step

    @property
    def _training(self) -> float:
        """Gives the seconds for a token."""
        student = self.candidate.shape
        hardware = self.hardware
        forwards = 2 if hardware.workers > 1 or student.parameters > 10**9 else 1
        weights = forwards * student.layers * student.block_parameters
        columns = min(student.vocab, 8192) * student.hidden
        flops = 2 * weights + 4 * self.candidate.trained_parameters + 4 * columns
        return flops / self._flops / (hardware.workers if hardware.gpus else 1)

    @property
    def _flops(self) -> float:
        """On a CPU, the work between the products does not gain from bfloat16."""
        processor = self.hardware.processor
        if self.hardware.gpus:
            return _OF_A_GPUS_PEAK * processor.flops
        return 1 / (1 / processor.flops + 1 / processor.exact_flops)
