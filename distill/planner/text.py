"""Estimates what a token of training text costs, by each way to get one, and picks the way."""

from dataclasses import dataclass
from functools import cached_property

from distill.decode.timing import Timings
from distill.families.shape import Shape
from distill.formats.quant import Q8_0
from distill.generate import capacity
from distill.methods.method import Candidate
from distill.models.weights import Weights
from distill.planner.config import AUTO, RunConfig
from distill.planner.dummy_model import weights_read
from distill.planner.hardware import OF_A_GPUS_PEAK, Hardware
from distill.planner.space import is_pipelined, sequences_at_once, target_bytes
from distill.util.units import show_rate

GIVEN = 1.35  # tokens of text for each that is written
_READ = 1.15  # tokens for each that is written. An opening that is shared is read once.
_RANKING = 5e-8  # seconds for each logit of a written token, on one core
_PIPELINE_BUSY = 0.9  # of the time
WRITERS_WORTH = 0.5  # A small model's token teaches at least so much of what the teacher's does.
_MANY = 10**9  # tokens


@dataclass(frozen=True)
class TextCosts:
    """Each cost is in seconds for a token that takes a loss."""

    config: RunConfig
    hardware: Hardware
    candidate: Candidate
    timings: Timings
    reading_rate: float  # the target's tokens a second, in a large batch

    @cached_property
    def writer(self) -> Weights | None:
        """A head keeps its teacher, whose states come free with the text that it writes."""
        config = self.config
        if not config.writer or config.writer_choice != AUTO:
            return config.writer
        is_quicker = self._borrowing(config.writer) < WRITERS_WORTH * self._writing()
        return config.writer if is_quicker and not self.candidate.features else None

    @property
    def scoring(self) -> float:
        hardware, teacher = self.hardware, self.config.teacher.shape
        if not is_pipelined(self.config, hardware, self.candidate):
            return 1 / self.reading_rate
        flops = OF_A_GPUS_PEAK * hardware.processor.flops * hardware.workers * _PIPELINE_BUSY
        return 2 * weights_read(teacher) / flops

    def mixed(self, tokens: int = _MANY) -> float:
        """Gives the cost for the run's own mix, where so many `tokens` are wanted."""
        weight = self.config.text_weight
        rest = self._borrowing(self.writer, tokens) if self.writer else self._writing(tokens)
        return weight * self.scoring + (1 - weight) * rest

    def described(self) -> str:
        if self.config.teacher_url:
            return "The server's speed is not known, so this is the teacher's on this machine."
        ways = [f"the teacher writes {show_rate(1 / self._writing())} tokens a second"]
        place = " in a pipeline" * is_pipelined(self.config, self.hardware, self.candidate)
        ways.append(f"it scores a corpus{place} at {show_rate(1 / self.scoring)}")
        if small := self.config.writer:
            rate = show_rate(1 / self._borrowing(small))
            ways.append(f"it scores what {small.name} writes at {rate}")
        chosen = f"{self.writer.name} writes" if self.writer else "The teacher writes"
        rest = " what the corpus leaves" * bool(self.config.text_weight)
        return f"{chosen}{rest}. Of the ways to get text: {'; '.join(ways)}."

    def _borrowing(self, writer: Weights, tokens: int = _MANY) -> float:
        return self._writing(tokens, writer.shape) + GIVEN * self.scoring

    def _writing(self, tokens: int = _MANY, small: Shape | None = None) -> float:
        """Each step reads the weights once, for all of the batch."""
        config, hardware = self.config, self.hardware
        shape = small or config.teacher.shape
        share = weights_read(shape) / weights_read(config.teacher.shape)
        size = Q8_0.bytes_per_weight * small.parameters if small else target_bytes(config)
        room = hardware.processor.memory or hardware.memory or 0
        at_once = sequences_at_once(config, hardware)
        if small:
            at_once = capacity.sequences_at_once(small, room, bool(hardware.gpus))
        at_once = min(at_once, capacity.needed(tokens))
        ranking = _RANKING * shape.vocab / hardware.threads
        copies = hardware.workers if hardware.gpus and capacity.suits_torch(shape, room) else 1
        # Each token also reads its own conversation's keys and values.
        cache = capacity.cache_bytes(shape, capacity.Batch(1, capacity.typically_written(tokens)))
        reading = self.timings.step * (1 / at_once + cache / size)
        return (share * (_READ / self.reading_rate + reading) + ranking) / copies
