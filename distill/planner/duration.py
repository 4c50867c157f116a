"""How long each stage of a run should take, and how many tokens it gets through."""

from dataclasses import dataclass

from distill.decode.timing import Timings
from distill.families.shape import Shape
from distill.generate import plan
from distill.methods.files import TARGET_QUANT
from distill.planner.brief import Brief
from distill.planner.candidates import Candidate
from distill.planner.hardware import Hardware
from distill.planner.packing import packings
from distill.planner.stand_in import weights_read
from distill.util.budget import GENERATE_UNTIL, PASSES, measuring_seconds

MEASURED, ESTIMATED, BUDGET = "measured", "estimated", "budget"

# Seconds for a weight, on one core: to read it as float32, to write it as F16, and to quantise it.
_READING, _WRITING, _QUANTISING = 3e-9, 8e-9, 15e-9
_K_QUANTISING = 180e-9  # which searches for its scales
_RANKING = 5e-8  # seconds for each logit of a written token, on one core
_OF_PEAK, _OF_A_GPUS_PEAK = 0.5, 0.3  # the share of the matmul rate that real work gets
_GIVEN = 1.35  # tokens of text for each that the teacher writes
_MOST_PASSES, _SHARED = 8, 0.8  # generating and training have about that much of a budget
_LEAST_WRITTEN, _LEAST_STEPS = 1000, 200
_ANSWER, _PROMPT = 96, 80  # tokens
_LOADING = 5  # seconds, in any stage


@dataclass(frozen=True)
class Duration:
    seconds: float
    tokens: int = 0
    basis: str = ESTIMATED  # or from a rate that was timed here, or a share of the budget


@dataclass(frozen=True)
class Clock:
    brief: Brief
    hardware: Hardware
    candidate: Candidate
    timings: Timings
    reading_rate: float  # the target's tokens a second, in a large batch

    @property
    def generate_until(self) -> float:
        """A share of the budget. It grows where training would pass over the text too often."""
        usual = GENERATE_UNTIL[self.candidate.method]
        if self.brief.teacher_url:  # whose speed is not known
            return usual
        writing = self._writing(10**9)
        return max(usual, _SHARED * writing / (writing + _MOST_PASSES * _GIVEN * self._training))

    def stages(self) -> dict[str, Duration]:
        brief, timed = self.brief, ESTIMATED if self.hardware.described else MEASURED
        convert = Duration(brief.converts * self._packing(brief.teacher.shape, TARGET_QUANT))
        budget = brief.seconds or 0
        allowed = max(self.generate_until * budget - convert.seconds, 0)
        tokens = brief.tokens or max(round(allowed / self._writing(10**9)), _LEAST_WRITTEN)
        writing = tokens * self._writing(tokens) + _LOADING * bool(brief.tokens)
        generate = Duration(writing, tokens, ESTIMATED if brief.teacher_url else timed)
        prune, export = self._prune(tokens), self._export()
        steps = brief.measured_prompts * (3 + bool(brief.sibling)) * self._round
        if brief.tokens:
            trained = round(PASSES[self.candidate.method] * _GIVEN * tokens)
            train = Duration(_LOADING + trained * self._training, trained)
            measure = Duration(_LOADING + steps * self.timings.step, basis=timed)
        else:
            kept = measuring_seconds(budget, self.timings.step)
            left = max(budget - kept - convert.seconds - writing - prune.seconds, 0)
            train = Duration(left, round(left / self._training), BUDGET)
            least, most = _LEAST_STEPS * self.timings.step, _LOADING + steps * self.timings.step
            measure = Duration(min(max(kept - export.seconds, least), most), basis=BUDGET)
        return {
            "convert": convert,
            "generate": generate,
            "prune": prune,
            "train": train,
            "export": export,
            "eval": measure,
        }

    def _writing(self, tokens: int) -> float:
        """Seconds for a token. Each step reads the weights once, for all of the batch."""
        teacher, hardware = self.brief.teacher.shape, self.hardware
        room = hardware.processor.memory or hardware.memory or 0
        at_once = plan.sequences_at_once(teacher, plan.CONVERSATION, room, bool(hardware.gpus))
        at_once = min(at_once, max(tokens // plan.TYPICALLY_WRITTEN, 6))
        ranking = _RANKING * teacher.vocab / hardware.threads
        copies = hardware.workers if hardware.gpus and plan.suits_torch(teacher, room) else 1
        return (1 / self.reading_rate + self.timings.step / at_once + ranking) / copies

    def _prune(self, written: int) -> Duration:
        teacher, student = self.candidate.source.shape, self.candidate.shape
        if self.candidate.method != "prune":
            return Duration(_LOADING + _WRITING * student.parameters)
        tokens = plan.calibration_tokens(written, student)
        judged = max(tokens // 5, 1024)
        passes = 2 * teacher.layers * teacher.block_parameters * (tokens + 2 * judged)
        exact = 4 * judged * teacher.vocab * teacher.hidden + _repair(teacher, student, tokens)
        files = 3 * _READING * teacher.parameters + _WRITING * student.parameters
        seconds = passes / self._flops + exact / _OF_PEAK / self.hardware.processor.exact_flops
        return Duration(_LOADING + files + seconds, tokens)

    def _export(self) -> Duration:
        student = self.candidate.shape
        ways = packings(student, self.brief.quant, self.hardware.memory)
        judging = 3000 / self.reading_rate * weights_read(student)
        judging /= weights_read(self.brief.teacher.shape)
        timing = 100 * self.timings.step * self.brief.loads_target
        return Duration(sum(self._packing(student, way.body) + judging for way in ways) + timing)

    def _packing(self, shape: Shape, quant: str) -> float:
        quantising = _K_QUANTISING if "_K" in quant else _QUANTISING
        each = _READING + _WRITING + quantising / self.hardware.threads
        return 2 + each * shape.parameters

    @property
    def _round(self) -> float:
        """A prompt and its answer, in plain steps."""
        return _ANSWER + _PROMPT / self.reading_rate / self.timings.step

    @property
    def _training(self) -> float:
        """Seconds for a token."""
        student, hardware = self.candidate.shape, self.hardware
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


def _repair(teacher: Shape, student: Shape, tokens: int) -> float:
    """FLOPs in float32, for the basis and for every fit."""
    wide, narrow, heads = teacher.hidden, student.hidden, student.heads * student.head_size
    rows = heads + 2 * student.kv_heads * student.head_size + (1 + student.gated) * student.ffn
    units = heads + student.ffn
    squares = 2 * narrow**2 + heads**2 + student.ffn**2
    by_token = rows * (wide + 3 * narrow) + squares + 2 * narrow * (units + wide)
    solving = student.ffn**3 / 3 + 3 * squares * narrow + wide * narrow * (rows + units)
    basis = 10 * wide**3 * (narrow < wide) + 2 * teacher.outer_parameters * narrow
    return basis + 2 * student.layers * (tokens * by_token + solving)
