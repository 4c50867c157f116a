"""The memory and disk that each stage of a run should take at its peak, in bytes."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

from distill.families.shape import Shape
from distill.formats.gguf_file import split_parts
from distill.generate import plan
from distill.models.weights import Weights
from distill.planner.brief import Brief
from distill.planner.candidates import Candidate
from distill.planner.hardware import Hardware
from distill.planner.packing import packings

Q8_BYTES, Q4_BYTES = 1.0625, 0.6  # for a weight

_PROCESS = 0.55 * 2**30  # Python, torch and llama.cpp, with no model
_TRANSFORMERS = 0.3 * 2**30
_LONGEST_BATCH = 2048  # tokens


@dataclass(frozen=True)
class Space:
    memory: float  # on the first machine
    disk: float  # with all that earlier stages left
    gpu: float = 0  # on each


@dataclass(frozen=True)
class Footprint:
    brief: Brief
    hardware: Hardware
    candidate: Candidate
    tokens: int  # that the teacher writes
    cache: int

    def download(self) -> Space:
        return Space(0, self._downloads)

    def convert(self) -> Space:
        """Through F16, a tensor at a time."""
        teacher = self.brief.teacher.shape
        return Space(_PROCESS + 6 * _largest(teacher), self._models + 2 * teacher.parameters)

    def generate(self) -> Space:
        teacher, hardware = self.brief.teacher.shape, self.hardware
        disk = self._models + self.cache
        if self.brief.teacher_url:
            return Space(_PROCESS, disk)
        room = hardware.processor.memory or hardware.memory or 0
        at_once = plan.sequences_at_once(teacher, plan.CONVERSATION, room, bool(hardware.gpus))
        at_once = min(at_once, max(self.tokens // plan.TYPICALLY_WRITTEN, 1))
        working = at_once * (plan.CONVERSATION * plan.kv_bytes(teacher) + 12 * teacher.vocab)
        if plan.suits_torch(teacher, room) and not self.brief.teacher.closed:
            each = hardware.processor.weight_bytes
            working += each * teacher.parameters + 4 * teacher.outer_parameters
        elif hardware.gpus:
            working //= hardware.gpus
        host, gpu = self._target
        if hardware.gpus:
            return Space(_PROCESS + host, disk, min(gpu + working, max(gpu, room)))
        # The engine and the batch are chosen to fit whatever the target leaves.
        return Space(min(_PROCESS + host + working, max(_PROCESS + host, room)), disk, gpu)

    def prune(self) -> Space:
        source, student = self.candidate.source.shape, self.candidate.shape
        disk = self._models + self.cache
        if self.candidate.method != "prune":
            tables = 12 * source.outer_parameters if self.candidate.features else 0
            return Space(_PROCESS + tables + 8 * _largest(student), disk + 4 * student.parameters)
        tokens = plan.calibration_tokens(self.tokens, student)
        needed = plan.pruning_memory(source, student, tokens)
        disk += plan.pruning_disk(source, student, tokens)
        return Space(_PROCESS + needed, disk, needed if self.hardware.gpus else 0)

    def train(self) -> Space:
        student, hardware, trained = self.candidate.shape, self.hardware, self._trained
        weights, copies = 4 * student.parameters, self._near
        # A checkpoint holds the current and the best weights and two moments, and replaces another.
        disk = self._models + self.cache + weights + max(32 * trained, 16 * trained + weights)
        per_token = 24 * student.hidden + 12 * student.ffn
        kept = 2 + student.layers // 10 if self._recomputes else student.layers
        activations = (4096 if hardware.gpus else _LONGEST_BATCH) * per_token * kept
        processes = copies * (_PROCESS + _TRANSFORMERS)
        if not hardware.gpus:
            return Space(processes + copies * (weights + activations) + 26 * trained, disk)
        sharded = 20 * trained / hardware.workers + 8 * student.block_parameters
        gpu = weights - 4 * trained + sharded + activations
        return Space(processes + copies * weights + 16 * trained, disk, gpu)

    def export(self) -> Space:
        student = self.candidate.shape
        packed = len(packings(student, self.brief.quant, self.hardware.memory)) * student.parameters
        disk = self._trained_folder + 16 * self._trained + 2 * student.parameters + 0.8 * packed
        if not self.brief.loads_target:
            return Space(_PROCESS + 6 * _largest(student), disk)
        return self._beside_target(0.8 * packed, disk)

    def eval(self) -> Space:
        sibling = self.brief.sibling.shape.parameters if self.brief.sibling else 0
        drafts = Q8_BYTES * (self.candidate.shape.parameters + sibling)
        return self._beside_target(drafts, self._trained_folder + drafts)

    def _beside_target(self, drafts: float, disk: float) -> Space:
        host, gpu = self._target
        if gpu:
            return Space(_PROCESS + _TRANSFORMERS + host, disk, gpu + drafts / self._all_gpus)
        return Space(_PROCESS + _TRANSFORMERS + host + drafts, disk)

    @property
    def _near(self) -> int:
        """Workers on the first machine."""
        return min(self.hardware.workers, self.hardware.gpus or self.hardware.workers)

    @property
    def _all_gpus(self) -> int:
        return max(self.hardware.gpus, 1)

    @property
    def _recomputes(self) -> bool:
        return self.hardware.workers > 1 or self.candidate.shape.parameters > 10**9

    @property
    def _trained(self) -> int:
        return self.candidate.trained_parameters

    @property
    def _trained_folder(self) -> float:
        return self._models + self.cache + 8 * self.candidate.shape.parameters

    @cached_property
    def _target(self) -> tuple[float, float]:
        """In main memory, and on each GPU."""
        layers, size = self.hardware.gpu_layers, target_bytes(self.brief)
        offloaded = 1 if layers < 0 else min(layers / self.brief.teacher.shape.layers, 1)
        host = (1 - offloaded) * size
        if self.hardware.repacks:  # the file's own pages go when memory is short
            host = min(2 * host, max(host, (self.hardware.memory or 0) / 2))
        return host, offloaded * size / self._all_gpus

    @cached_property
    def _downloads(self) -> float:
        models = {self.brief.teacher, self.candidate.source, self.brief.sibling}
        return sum(_missing(model) for model in models if model)

    @property
    def _models(self) -> float:
        return self._downloads + self.brief.converts * target_bytes(self.brief)


def target_bytes(brief: Brief) -> float:
    if brief.target:
        return sum(part.stat().st_size for part in split_parts(brief.target))
    return Q8_BYTES * brief.teacher.shape.parameters


def stored_parameters(model: Weights) -> int:
    """With the experts that a token leaves idle."""
    if model.closed and model.gguf:
        return sum(prod(tensor.dims) for tensor in model.gguf.tensors.values())
    return model.shape.parameters


def _missing(model: Weights) -> float:
    """What is still to be fetched, at 16 bits."""
    if model.gguf:
        return 0
    here = sum(file.stat().st_size for file in model.path.glob("*.safetensors"))
    return max(2 * model.shape.parameters - here, 0)


def _largest(shape: Shape) -> int:
    return max(map(prod, (shape.outer_tensors() | shape.block_tensors()).values()))
