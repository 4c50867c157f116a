"""How fast the target and each draft step: timed here, or reckoned from a data sheet."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter

from distill.decode.cost import ON_GPU
from distill.decode.timing import ROOM, Timings, time_steps
from distill.families.llama import LLAMA
from distill.families.shape import Shape
from distill.generate import plan
from distill.llamacpp import Context, Model, gpu_layers_for
from distill.methods.eagle3.layout import HeadShape
from distill.methods.files import TARGET_QUANT
from distill.methods.loading import drafter_for, load
from distill.planner.brief import Brief
from distill.planner.candidates import Candidate
from distill.planner.hardware import Processor
from distill.planner.space import Q4_BYTES, Q8_BYTES, stored_parameters, target_bytes
from distill.planner.stand_in import reduced, stand_in, weights_read
from distill.util import machine
from distill.util.files import cache_home

_MOST_TARGET, _MOST_DRAFT = 1 << 30, 1 << 28  # parameters; beyond these, time goes by size
_TEXT = 160  # tokens of context while timing
_LAYER_SECONDS = 44e-6  # however small the layer: from SmolLM2-360M on an H200
_OF_BANDWIDTH, _OF_FLOPS = 0.7, 0.3


@dataclass(frozen=True)
class Option:
    candidate: Candidate
    quant: str
    ready: bool = False  # off the shelf


def reckoned(brief: Brief, options: list[Option], gpu: Processor) -> tuple[Timings, float]:
    """As `timed` gives them. A model that spans GPUs has only one at work at a time."""

    def step(shape: Shape, weight_bytes: float) -> float:
        reading = weights_read(shape) * weight_bytes / (_OF_BANDWIDTH * gpu.bandwidth)
        return reading + shape.layers * _LAYER_SECONDS

    teacher = brief.teacher.shape
    target = step(teacher, target_bytes(brief) / stored_parameters(brief.teacher))
    drafts = [step(o.candidate.shape, Q4_BYTES if o.quant < "Q6" else Q8_BYTES) for o in options]
    rate = _OF_FLOPS * gpu.flops / (2 * weights_read(teacher))
    return Timings(target, ON_GPU, [draft / target for draft in drafts]), rate


def timed(brief: Brief, options: list[Option]) -> tuple[Timings, float]:
    """Also how many tokens the target reads in a second."""
    teacher, placement = brief.teacher, brief.placement
    threads, size = placement.thread_count, _TEXT + ROOM
    layers, draft_layers = (
        gpu_layers_for(placement.device, asked)
        for asked in (placement.gpu_layers, placement.draft_gpu_layers)
    )
    cache_home().mkdir(parents=True, exist_ok=True)  # the system's own folder may be in memory
    with tempfile.TemporaryDirectory(dir=cache_home()) as scratch:
        folder, shape = Path(scratch), teacher.shape
        if brief.target and target_bytes(brief) < machine.free_memory() // 2:
            model = Model(brief.target, gpu_layers=layers)
        else:
            shape = reduced(shape, _MOST_TARGET)
            model = Model(
                stand_in(LLAMA if teacher.closed else teacher.family, shape, TARGET_QUANT, folder),
                gpu_layers=layers,
            )
        target, scale = (
            Context(model, size, threads),
            weights_read(teacher.shape) / weights_read(shape),
        )
        drafters, scales = [], []
        for option in options:
            whole = option.candidate.shape
            if isinstance(whole, HeadShape):
                head_for = plan.HEAD_SHAPES[option.candidate.method]
                small: Shape = head_for(replace(shape, vocab=model.vocab_size))
            else:
                small = reduced(whole, _MOST_DRAFT)
            draft = load(
                stand_in(option.candidate.family, small, option.quant, folder), draft_layers
            )
            drafters.append(drafter_for(target, draft, size, threads))
            scales.append(weights_read(whole) / weights_read(small) / scale)
        text = [1] * max(target.size - ROOM, 1)
        target.feed(text[:1], 0)  # the first pass pages the weights in
        began = perf_counter()
        target.feed(text[1:], 0)
        rate = len(text) / (perf_counter() - began) / scale
        steps = time_steps(target, drafters)
    drafts = [share * factor for share, factor in zip(steps.drafts, scales, strict=True)]
    return Timings(steps.step * scale, steps.verify, drafts), rate
