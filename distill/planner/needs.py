"""Works out what a run needs stage by stage, what the machine lacks, and the ways out."""

from distill.formats.plan import Needs, StageNeeds
from distill.formats.rundir import stored_run
from distill.planner.duration import Duration, Schedule
from distill.planner.space import Footprint, Space, stored_parameters, target_bytes
from distill.util.machine import lacking
from distill.util.units import show_bytes, show_duration

_OVERRUN = 300  # seconds. A run that would pass its budget by more is refused.
_Q4_K_M_BYTES = 0.6  # Each weight takes this, since the mix keeps some tensors larger.


def needs(schedule: Schedule) -> Needs:
    config = schedule.config
    hardware = schedule.hardware
    durations = {"download": Duration(0), **schedule.stages()}
    tokens = durations["generate"].tokens
    text, states = schedule.text_bytes(tokens), schedule.states_bytes(tokens)
    cache = text + min(states, bound := schedule.states_limit)
    reads = schedule.readings(tokens) > 0
    footprint = Footprint(
        config, hardware, schedule.candidate, tokens, cache, reads, schedule.text.writer
    )
    before = {"download": footprint.download().disk, "convert": config.converts}
    stages = [
        _stage_needs(name, getattr(footprint, name)(), durations[name])
        for name in (*filter(before.get, before), *config.stages)
    ]
    # A larger machine may have done the first of them.
    left = [stage for stage in stages if stage.stage not in config.done] or stages[-1:]
    memory = max(stage.memory_bytes for stage in left)
    gpu = max(stage.gpu_bytes for stage in left)
    disk = max(stage.disk_bytes for stage in stages)
    limits = (
        (memory, hardware.memory, "memory"),
        (gpu, hardware.gpu_memory, "memory on each GPU"),
        (disk, None if stored_run(config.folder) else hardware.disk, "disk"),
    )
    reasons = [lacking(peak, room, what) for peak, room, what in limits if room is not None]
    if _is_too_short(schedule):
        reasons.append(
            f"takes at least {show_duration(schedule.least_seconds)}, which is over --budget"
        )
    return Needs(
        teacher_tokens=tokens,
        generate_until=schedule.generate_until,
        cache_bytes=cache,
        cache_limit_bytes=bound,
        memory_bytes=memory,
        gpu_bytes=gpu,
        disk_bytes=disk,
        stages=stages,
        reasons=[reason for reason in reasons if reason],
    )


def _is_too_short(schedule: Schedule) -> bool:
    config = schedule.config
    if not config.seconds or config.is_open_ended or stored_run(config.folder):
        return False
    return schedule.least_seconds > config.seconds + _OVERRUN


def _stage_needs(name: str, space: Space, duration: Duration) -> StageNeeds:
    return StageNeeds(
        stage=name,
        memory_bytes=round(space.memory),
        gpu_bytes=round(space.gpu),
        disk_bytes=round(space.disk),
        tokens=duration.tokens,
        seconds=duration.seconds,
        basis=duration.basis,
        how=duration.how,
    )


def ways_out(schedule: Schedule) -> list[str]:
    """Suggests what to change in a run that does not fit."""
    config = schedule.config
    ways = []
    if _is_too_short(schedule):
        ways.append("Leave out --budget, and the plan proposes one.")
    quantised = _Q4_K_M_BYTES * stored_parameters(config.teacher)
    if not config.teacher.gguf or target_bytes(config) > 1.2 * quantised:
        ways.append(
            f"Give a quantised GGUF as --teacher. At Q4_K_M it is about {show_bytes(quantised)}, "
            "and needs no converting."
        )
    if config.loads_target:
        ways.append(
            "Let a server write the text: --teacher-url URL --until export. "
            "The teacher is then only read from disk, a block at a time."
        )
    ways.append("Give a smaller --size, or align a small model with --student.")
    if schedule.hardware.gpus:
        ways.append("Train on more GPUs with torchrun, or offload less with --gpu-layers.")
    else:
        ways.append("Use a larger machine. To plan for one, add --gpus 8xH100 to distill plan.")
    return ways
