"""What a run needs stage by stage, what the machine lacks, and the ways out."""

from typing import Any

from distill.formats.rundir import STAGES, stored_run
from distill.generate import plan
from distill.planner.duration import Clock, Duration
from distill.planner.space import Q4_BYTES, Footprint, stored_parameters, target_bytes
from distill.util.machine import lacking
from distill.util.units import show_bytes

_ENDLESS_DISK = 1 << 50


def needs(clock: Clock) -> dict[str, Any]:
    brief, hardware, candidate = clock.brief, clock.hardware, clock.candidate
    durations = {"download": Duration(0), **clock.stages()}
    tokens = durations["generate"].tokens
    free = _ENDLESS_DISK if hardware.disk is None else hardware.disk
    cache, bound = plan.cache_bytes(tokens, candidate.features, free)
    footprint = Footprint(brief, hardware, candidate, tokens, cache)
    names = ["download"] * bool(footprint.download().disk) + ["convert"] * brief.converts
    stages = []
    for name in (*names, *STAGES[: STAGES.index(brief.until) + 1]):
        space, duration = getattr(footprint, name)(), durations[name]
        stages.append({
            "stage": name,
            "memory_bytes": round(space.memory),
            "gpu_bytes": round(space.gpu),
            "disk_bytes": round(space.disk),
            "tokens": duration.tokens,
            "seconds": duration.seconds,
            "basis": duration.basis,
        })  # fmt: skip
    peaks = {key: max(stage[key] for stage in stages) for key in stages[0] if "bytes" in key}
    rooms = {
        ("memory_bytes", "memory"): hardware.memory,
        ("gpu_bytes", "memory on each GPU"): hardware.processor.memory or None,
        ("disk_bytes", "disk"): None if stored_run(brief.folder) else hardware.disk,
    }
    reasons = (
        lacking(peaks[key], room, what) for (key, what), room in rooms.items() if room is not None
    )
    return {
        "teacher_tokens": tokens,
        "generate_until": clock.generate_until,
        "cache_bytes": cache,
        "cache_limit_bytes": bound,
        **peaks,
        "stages": stages,
        "reasons": [reason for reason in reasons if reason],
    }


def ways_out(clock: Clock) -> list[str]:
    """For a run that does not fit."""
    brief, ways = clock.brief, []
    quantised = Q4_BYTES * stored_parameters(brief.teacher)
    if not brief.teacher.gguf or target_bytes(brief) > 1.2 * quantised:
        ways.append(
            f"Give a quantised GGUF as --teacher. At Q4_K_M it is about {show_bytes(quantised)}, "
            "and needs no converting."
        )
    if brief.loads_target:
        ways.append(
            "Let a server write the text: --teacher-url URL --until export. "
            "The teacher is then only read from disk, a block at a time."
        )
    ways.append("Give a smaller --size, or align a small model with --student.")
    if clock.hardware.gpus:
        ways.append("Train on more GPUs with torchrun, or offload less with --gpu-layers.")
    else:
        ways.append("Use a larger machine. To plan for one, add --gpus 8xH100 to distill plan.")
    return ways
