"""Estimates how long each stage of a run takes, and how many tokens it gets through."""

from dataclasses import dataclass, replace
from functools import cached_property

from distill.decode.timing import Timings
from distill.families.shape import Shape
from distill.formats.quant import Q8_0, Quant
from distill.formats.samples import ROW
from distill.methods.method import Candidate
from distill.planner.config import RunConfig
from distill.planner.dummy_model import weights_read
from distill.planner.hardware import OF_A_GPUS_PEAK, Hardware
from distill.planner.quant_options import can_round, quant_options
from distill.planner.text import GIVEN, TextCosts
from distill.util.budget import MOST_PASSES, measuring_seconds
from distill.util.units import show_count, show_rate

MEASURED = "measured"
ESTIMATED = "estimated"
BUDGET = "budget"

# Seconds for a weight, on one core: to read it as float32, to write it as F16, and to quantise it.
_READING = 3e-9
_WRITING = 8e-9
_QUANTISING = 15e-9
_K_QUANTISING = 180e-9  # which searches for its scales
_FITTING = 150e-9  # to two grids
_OF_PEAK = 0.5  # Real work gets this share of a CPU's matmul rate.
_ROWS = 1.5  # on disk, which errs on the safe side
_DISK_RATE = 1e9  # bytes a second
_MOST_STATES = 1 << 40  # bytes
_ROUNDED = 4000, 24_000  # Rounding takes as long as training on between so many tokens.
_MOST_ROUNDING = 0.25  # of a budget
_SHARED = 0.8  # Generating and training have about this much of a budget.
_USUALLY_FIXED = 0.1  # Converting and cutting take under so much of it.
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
    how: str = ""  # This says what it rests on.


@dataclass(frozen=True)
class Schedule:
    config: RunConfig
    hardware: Hardware
    candidate: Candidate
    timings: Timings
    reading_rate: float  # the target's tokens a second, in a large batch
    is_timed: bool = True  # Otherwise those two are estimates.

    @cached_property
    def text(self) -> TextCosts:
        return TextCosts(
            self.config, self.hardware, self.candidate, self.timings, self.reading_rate
        )

    @cached_property
    def generate_until(self) -> float:
        """Gives the share of the budget at which the text ends.

        It grows where training would pass over the text too often, and shrinks where it would not
        get through it once. The two share only what the stages that no budget shortens leave them.
        """
        usual = self.candidate.method.generate_until
        if not (budget := self.config.seconds):
            return usual
        free = max((1 - self.rounding_share) * budget - self._reserved - self.fixed_seconds, 0)
        share = least = most = usual / _SHARED
        if not self.config.teacher_url:  # whose speed is not known
            writing = self.text.mixed()
            each = GIVEN * self._learning(max(round(free / writing), 1))
            least = writing / (writing + (self.config.train.passes or MOST_PASSES) * each)
            most = writing / (writing + each)
        until = min((self._convert.seconds + min(max(share, least), most) * free) / budget, 1)
        is_usual = share <= most and (share >= least or until < usual)
        return usual if is_usual and self.fixed_seconds < _USUALLY_FIXED * budget else until

    @cached_property
    def fixed_seconds(self) -> float:
        """Converting and cutting take so long, with the text that this run is likely to have."""
        tokens = self.config.tokens or (self.config.seconds or 0) / 2 / self.text.mixed()
        return self._convert.seconds + self._initialise(round(tokens)).seconds

    @property
    def least_seconds(self) -> float:
        """No budget makes the run shorter than this."""
        learning = _LEAST_WRITTEN * (self.text.mixed(_LEAST_WRITTEN) + GIVEN * self._training)
        steps = self._convert, self._initialise(_LEAST_WRITTEN), self._export()
        return learning + sum(step.seconds for step in steps) + _LEAST_STEPS * self.timings.step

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
        generate = self._generate()
        prune = self._initialise(generate.tokens)
        export = self._export()
        rounding = self.rounding_share * (config.seconds or 0)
        if config.tokens:
            rounding = self.rounded * self._rounding(min(config.tokens, _ROUNDED[1]))
        spent = self._convert.seconds + generate.seconds + prune.seconds + rounding
        return {
            "convert": self._convert,
            "generate": generate,
            "prune": prune,
            "train": self._train(generate.tokens, spent),
            "export": replace(export, seconds=export.seconds + rounding),
            "eval": self._eval(export.seconds),
        }

    @property
    def _convert(self) -> Duration:
        config = self.config
        each = self._seconds_a_weight(Q8_0) - _WRITING  # It needs no file in F16.
        seconds = 2 + each * config.teacher.shape.parameters if config.converts else 0
        return Duration(seconds, how=self._per_weight(each))

    def _generate(self) -> Duration:
        config = self.config
        allowed = self.generate_until * (config.seconds or 0) - self._convert.seconds
        tokens = max(round(allowed / self.text.mixed()), _LEAST_WRITTEN, config.reused_tokens)
        tokens = config.tokens or tokens
        new = max(tokens - config.reused_tokens, 0)
        seconds = new * self.text.mixed(new) + (_LOADING if config.tokens else 0)
        if not config.tokens and new > _LEAST_WRITTEN and seconds > allowed > 0:
            tokens, seconds = tokens - round(new * (1 - allowed / seconds)), allowed
        basis = ESTIMATED if config.teacher_url else self._timed
        return Duration(seconds, tokens, basis, self.text.described())

    def _train(self, written: int, spent: float) -> Duration:
        """Earlier stages and rounding have `spent` so much."""
        config, passes = self.config, self._passes
        each = self._learning(written)
        how = f"It trains on {show_rate(1 / each)} tokens a second, {self._rate_of_work}."
        whole = round(passes * GIVEN * written)
        if not config.seconds:
            return Duration(_LOADING + whole * each, whole, how=how)
        left = max(config.seconds - spent - self._reserved, _LEAST_WRITTEN * each)
        if config.train.passes:
            left = min(left, whole * each)
        return Duration(left, round(left / each), BUDGET, how)

    def _learning(self, written: int) -> float:
        """Gives the seconds to train on a token. For a head, the teacher may have to read it."""
        return self._training + self.readings(written) / self._passes / self.reading_rate

    def _eval(self, exporting: float) -> Duration:
        config, step = self.config, self.timings.step
        steps = config.measured_prompts * (3 + bool(config.sibling or config.donors)) * self._round
        how = f"The target decodes {show_rate(1 / step)} tokens a second."
        most = _LOADING + steps * step
        if not config.seconds:
            return Duration(most, basis=self._timed, how=how)
        seconds = min(max(self._reserved - exporting, _LEAST_STEPS * step), most)
        return Duration(seconds, basis=BUDGET, how=how)

    @property
    def _timed(self) -> str:
        return MEASURED if self.is_timed else ESTIMATED

    @property
    def _reserved(self) -> float:
        """Export and eval get so much of a budget."""
        config = self.config
        return measuring_seconds(
            config.seconds or 0, self.timings.step, is_slow=config.measures_more
        )

    @property
    def _rate_of_work(self) -> str:
        flops = f"{self._flops / 1e12:.3g} TFLOPS"
        if self.hardware.gpus:
            return f"at {flops} a GPU, which is {OF_A_GPUS_PEAK:.0%} of its peak"
        return f"at {flops}, from torch's rate here"

    def _per_weight(self, each: float) -> str:
        return (
            f"It reads, writes and quantises {show_count(1 / each)} weights a second, a fixed rate."
        )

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

    def _initialise(self, written: int) -> Duration:
        work = self.candidate.method.work(self.candidate, written)
        files = _READING * work.weights_read + _WRITING * self.candidate.shape.parameters
        exact = work.exact_flops / _OF_PEAK / self.hardware.processor.exact_flops
        how = f"It reads the weights at a fixed rate, and computes {self._rate_of_work}."
        return Duration(_LOADING + files + work.flops / self._flops + exact, work.tokens, how=how)

    def _export(self) -> Duration:
        student = self.candidate.shape
        options = quant_options(
            self.candidate, self.config.quant, self.hardware.memory, self.rounded
        )
        judging = 3000 / self.reading_rate * weights_read(student)
        judging /= weights_read(self.config.teacher.shape)
        timing = 100 * self.timings.step if self.config.loads_target else 0
        seconds = sum(self._converting(student, option.body) + judging for option in options)
        each = self._seconds_a_weight(options[0].body)
        return Duration(seconds + timing, how=self._per_weight(each))

    def _converting(self, shape: Shape, quant: Quant) -> float:
        return 2 + self._seconds_a_weight(quant) * shape.parameters

    def _seconds_a_weight(self, quant: Quant) -> float:
        quantising = _K_QUANTISING if quant.is_k_quant else _QUANTISING
        return _READING + _WRITING + quantising / self.hardware.threads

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
            return OF_A_GPUS_PEAK * processor.flops
        return 1 / (1 / processor.flops + 1 / processor.exact_flops)
