"""Finds the latency of the target and of each draft, by timing them or from a data sheet."""

from dataclasses import dataclass, replace
from itertools import cycle, islice
from time import perf_counter

from distill.decode.cost import ON_GPU, step_work
from distill.decode.timing import ROOM, Timings, time_steps
from distill.engine.drafting import drafters_for
from distill.engine.drafts import load
from distill.eval.audition import audition_prompts
from distill.families.llama import LLAMA
from distill.families.shape import Shape
from distill.formats.quant import Q8_0, Quant
from distill.llamacpp import Model, open_slot
from distill.llamacpp.devices.gpus import gpus
from distill.methods.method import Candidate
from distill.planner.config import RunConfig
from distill.planner.dummy_model import dummy_model, reduced, weights_read
from distill.planner.hardware import OF_A_GPUS_PEAK, Processor
from distill.planner.space import stored_parameters, target_bytes
from distill.util import machine
from distill.util.errors import DistillError
from distill.util.files import cache_home, scratch_folder

# A model with more parameters is timed at this size, and its time is scaled.
_MOST_TARGET = 1 << 30
_MOST_DRAFT = 1 << 28
_TEXT = 160  # tokens of context while timing
_LAYER_SECONDS = 44e-6  # however small the layer: from SmolLM2-360M on an H200
_OF_BANDWIDTH = 0.7
_FLOPS_A_BYTE = 15  # This gives a rough bandwidth, where no data sheet does.


@dataclass(frozen=True)
class Option:
    candidate: Candidate
    quant: Quant
    ready: bool = False  # off the shelf


def estimated(config: RunConfig, options: list[Option], gpu: Processor) -> tuple[Timings, float]:
    """Estimates what `timed` measures. A model that spans GPUs has only one at work at a time."""

    bandwidth = gpu.bandwidth or gpu.exact_flops / _FLOPS_A_BYTE

    def step(shape: Shape, weight_bytes: float) -> float:
        reading = weights_read(shape) * weight_bytes / (_OF_BANDWIDTH * bandwidth)
        return reading + shape.layers * _LAYER_SECONDS

    teacher = config.teacher.shape
    target = step(teacher, target_bytes(config) / stored_parameters(config.teacher))
    drafts = [step(o.candidate.shape, o.quant.bytes_per_weight) for o in options]
    rate = OF_A_GPUS_PEAK * gpu.flops / (2 * weights_read(teacher))
    return Timings(target, ON_GPU, [draft / target for draft in drafts], on_gpu=True), rate


def timed(config: RunConfig, options: list[Option]) -> tuple[Timings, float]:
    """Gives the timings, and how many tokens of a prompt the target reads in a second."""
    teacher = config.teacher
    placement = config.placement
    size = _TEXT + ROOM
    with scratch_folder(cache_home()) as folder:
        shape = teacher.shape
        path = config.runnable
        room = machine.free_memory() // 2
        if placement.gpu_layers:
            room += sum(gpu.free for gpu in gpus() if not gpu.shares_memory)
        if not path or target_bytes(config) >= room:
            shape = reduced(shape, _MOST_TARGET)
            path = dummy_model(
                LLAMA if teacher.opaque else teacher.family, shape, Q8_0.type, folder
            )
        beside = len(options) * _MOST_DRAFT
        model = placement.load(path, size, beside)
        target = open_slot(model, size, placement.threads, shows_layers=True)
        scale = _scale(teacher.shape, shape, placement.gpu_layers)
        drafters = []
        scales = []
        for option in options:
            candidate = option.candidate
            small = candidate.method.timed_shape(candidate, replace(shape, vocab=target.vocab_size))
            small = small or reduced(candidate.shape, _MOST_DRAFT)
            path = dummy_model(candidate.family, small, option.quant.type, folder)
            draft = load(path, placement.draft_gpu_layers)
            drafters += drafters_for(draft, [target], placement.threads)
            scales.append(_scale(candidate.shape, small, placement.draft_gpu_layers) / scale)
        text = _text(target.model, max(target.size - ROOM, 1))
        target.feed(text[:1], 0)  # the first pass pages the weights in
        began = perf_counter()
        target.feed(text[1:], 0)
        rate = len(text) / (perf_counter() - began) / _scale(teacher.shape, shape, 0)
        steps = time_steps(target, drafters)
    drafts = [share * factor for share, factor in zip(steps.drafts, scales, strict=True)]
    return replace(steps, step=steps.step * scale, drafts=drafts), rate


def _scale(shape: Shape, timed: Shape, gpu_layers: int) -> float:
    """Says how many times longer a step of `shape` takes than one of the shape that was timed."""
    whole, part = (step_work(weights_read(s), s.layers, bool(gpu_layers)) for s in (shape, timed))
    return whole / part


def _text(model: Model, length: int) -> list[int]:
    """Real words share fewer experts than arbitrary tokens do, so their batches cost more."""
    try:
        tokens = model.tokenize(" ".join(audition_prompts()))
    except DistillError:  # A dummy model has no tokenizer.
        tokens = [token % model.vocab_size for token in range(300, 300 + length)]
    return list(islice(cycle(tokens), length))
