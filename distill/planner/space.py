"""Estimates the memory and disk that each stage of a run takes at its peak, in bytes."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from distill.formats.gguf_file import gguf_bytes
from distill.formats.quant import Q8_0
from distill.generate import capacity
from distill.llamacpp.devices.fitting import SPARE
from distill.methods.method import Candidate
from distill.models.weights import Weights
from distill.planner.config import RunConfig
from distill.planner.hardware import Hardware
from distill.planner.quant_options import can_round, quant_options

_PROCESS = 0.55 * 2**30  # Python, torch and llama.cpp, with no model
_TRANSFORMERS = 0.3 * 2**30
_ROUNDING_BYTES = 28  # for each weight: its three copies, their gradients, and activations
_LONGEST_BATCH = 2048  # tokens
_FOR_WEIGHTS = 0.85  # of a GPU that the target is fitted to; caches and drafts get the rest


@dataclass(frozen=True)
class Space:
    memory: float  # on the first machine
    disk: float  # with all that earlier stages left
    gpu: float = 0  # on each


@dataclass(frozen=True)
class Footprint:
    config: RunConfig
    hardware: Hardware
    candidate: Candidate
    tokens: int  # that the teacher writes
    cache: int
    reads_states: bool  # The target is loaded beside a head that trains.
    writer: Weights | None  # It writes the text that the teacher scores.

    def download(self) -> Space:
        return Space(0, self._downloads)

    def convert(self) -> Space:
        """The teacher is converted a tensor at a time."""
        teacher = self.config.teacher.shape
        return Space(_PROCESS + 6 * teacher.largest_tensor, self._models)

    def generate(self) -> Space:
        disk = self._models + self.cache * (2 if self.writer else 1)
        if self.config.teacher_url:
            return Space(_PROCESS, disk)
        only_scores = self.writer or self.config.text_weight == 1
        if not (only_scores and is_pipelined(self.config, self.hardware, self.candidate)):
            return self._with_whole_teacher(disk)
        teacher = self.config.teacher.shape
        loading = self._near * (_PROCESS + 6 * teacher.largest_tensor)
        return Space(loading, disk, capacity.pipeline_bytes(teacher, self.hardware.workers))

    def _with_whole_teacher(self, disk: float) -> Space:
        teacher = self.config.teacher.shape
        hardware = self.hardware
        room = hardware.processor.memory or hardware.memory or 0
        at_once = sequences_at_once(self.config, hardware)
        at_once = min(at_once, capacity.needed(self.tokens))
        batch = capacity.Batch(at_once, at_once * capacity.CONVERSATION)
        working = capacity.cache_bytes(teacher, batch) + 12 * at_once * teacher.vocab
        host, gpu = self._target
        on_gpu = bool(gpu) and not hardware.unified
        if hardware.gpus and capacity.suits_torch(teacher, room) and not self.config.teacher.opaque:
            each = hardware.processor.weight_bytes
            working += each * teacher.parameters + 4 * teacher.outer_parameters
            on_gpu = True
        elif on_gpu:
            working //= self._all_gpus
        # The writer and the batch are chosen to fit whatever the target leaves.
        if on_gpu:
            most = max(gpu, hardware.gpu_memory or 0)
            return Space(_PROCESS + host, disk, min(gpu + working, most))
        return Space(min(_PROCESS + host + working, max(_PROCESS + host, room)), disk, gpu)

    def prune(self) -> Space:
        work = self.candidate.method.work(self.candidate, self.tokens)
        disk = self._models + self.cache + work.disk
        return Space(_PROCESS + work.memory, disk, work.gpu_memory if self.hardware.gpus else 0)

    def train(self) -> Space:
        student = self.candidate.shape
        hardware = self.hardware
        trained = self._trained
        weights = 4 * student.parameters
        copies = self._near
        # A checkpoint holds the current and the best weights and two moments, and replaces another.
        disk = self._models + self.cache + weights + max(32 * trained, 16 * trained + weights)
        per_token = 24 * student.hidden + 12 * student.ffn
        kept = 2 + student.layers // 10 if self._recomputes else student.layers
        activations = (4096 if hardware.gpus else _LONGEST_BATCH) * per_token * kept
        processes = copies * (_PROCESS + _TRANSFORMERS)
        host, beside = self._target if self.reads_states else (0, 0)
        processes += copies * host
        if not hardware.gpus:
            return Space(processes + weights + copies * activations + 26 * trained, disk, beside)
        sharded = 20 * trained / hardware.workers + 8 * student.block_parameters
        gpu = weights - 4 * trained + sharded + activations + beside
        # The workers share the best weights, and the first gathers them once more to save them.
        whole = copies if student.experts or self.candidate.features else 1
        return Space(processes + whole * weights + 4 * trained, disk, gpu)

    def export(self) -> Space:
        student = self.candidate.shape
        rounded = can_round(self.candidate, self.config.quant)
        options = quant_options(self.candidate, self.config.quant, self.hardware.memory, rounded)
        exported = len(options) * student.parameters
        disk = self._trained_folder + 16 * self._trained + 2 * student.parameters + 0.8 * exported
        space = Space(_PROCESS + 6 * student.largest_tensor, disk)
        if self.config.loads_target:
            space = self._beside_target(0.8 * exported, disk)
        if not rounded:
            return space
        rounding = _ROUNDING_BYTES * student.parameters
        disk += 4 * student.parameters
        if self.hardware.gpus:
            return Space(space.memory, disk, max(space.gpu, rounding))
        return Space(max(space.memory, _PROCESS + _TRANSFORMERS + rounding), disk)

    def eval(self) -> Space:
        sibling = self.config.sibling.shape.parameters if self.config.sibling else 0
        drafts = Q8_0.bytes_per_weight * (self.candidate.shape.parameters + sibling)
        return self._beside_target(drafts, self._trained_folder + drafts)

    def _beside_target(self, drafts: float, disk: float) -> Space:
        host, gpu = self._target
        if gpu and not self.hardware.unified:
            return Space(_PROCESS + _TRANSFORMERS + host, disk, gpu + drafts / self._all_gpus)
        return Space(_PROCESS + _TRANSFORMERS + host + drafts, disk, gpu)

    @property
    def _near(self) -> int:
        """Counts the workers on the first machine."""
        return min(self.hardware.workers, self.hardware.gpus or self.hardware.workers)

    @property
    def _all_gpus(self) -> int:
        return max(len(self.hardware.offload_room), 1)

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
        """Gives the target's bytes in main memory, and on each GPU."""
        size = target_bytes(self.config)
        offloaded = _offloaded_share(self.config, self.hardware)
        host = size if self.hardware.unified else (1 - offloaded) * size
        if self.hardware.repacks:  # the file's own pages go when memory is short
            host = min(2 * host, max(host, (self.hardware.memory or 0) / 2))
        return host, offloaded * size / self._all_gpus

    @cached_property
    def _downloads(self) -> float:
        models = {self.config.teacher, self.candidate.source, self.config.sibling, self.writer}
        models |= set(self.config.donors)
        return sum(model.missing_bytes for model in models if model)

    @property
    def _models(self) -> float:
        return self._downloads + (target_bytes(self.config) if self.config.converts else 0)


def is_pipelined(config: RunConfig, hardware: Hardware, candidate: Candidate) -> bool:
    """Foresees whether the workers will share the teacher's layers to score text."""
    fits = capacity.suits_pipeline(
        config.teacher.shape, hardware.workers, hardware.processor.memory
    )
    return fits and not (candidate.features or config.teacher.opaque or config.teacher_url)


def sequences_at_once(config: RunConfig, hardware: Hardware) -> int:
    """Foresees the size of the teacher's batch."""
    if offloaded := _offloaded_share(config, hardware):
        room = _offload_room(hardware) - round(offloaded * target_bytes(config))
    else:
        room = hardware.processor.memory or hardware.memory or 0
    on_gpu = bool(offloaded or hardware.gpus)
    shape = config.teacher.shape
    at_once = capacity.sequences_at_once(shape, room, on_gpu)
    on_torch = hardware.gpus and capacity.suits_torch(shape, hardware.processor.memory or 0)
    return at_once if on_torch else min(at_once, capacity.MOST_ON_LLAMA_CPP)


def _offload_room(hardware: Hardware) -> int:
    return sum(max(free - SPARE, 0) for free in hardware.offload_room)


def _offloaded_share(config: RunConfig, hardware: Hardware) -> float:
    if not (layers := hardware.gpu_layers):
        return 0
    if needs := config.target_needs:
        share = needs.share(replace(config.placement.wanted, layers=layers))
    else:
        share = 1 if layers < 0 else min(layers / config.teacher.shape.layers, 1)
    if config.placement.automatic:
        return min(share, _FOR_WEIGHTS * _offload_room(hardware) / target_bytes(config))
    return share


def target_bytes(config: RunConfig) -> float:
    if config.target:
        return gguf_bytes(config.target)
    return Q8_0.bytes_per_weight * config.teacher.shape.parameters


def stored_parameters(model: Weights) -> int:
    """Counts the experts that a token leaves idle too."""
    if model.opaque and model.gguf:
        return sum(prod(tensor.dims) for tensor in model.gguf.tensors.values())
    return model.shape.parameters
