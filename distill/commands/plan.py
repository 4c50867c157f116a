from pathlib import Path
from typing import Any

from distill.data.prompts import read_prompts
from distill.planner.brief import brief_for
from distill.planner.candidates import candidates
from distill.planner.choice import make_plan
from distill.planner.hardware import described
from distill.util.machine import Placement


def plan_run(
    teacher: str | Path,
    *,
    size: str | int | None = None,
    out: str | Path | None = None,
    budget: str | float | None = None,
    tokens: str | int | None = None,
    method: str = "auto",
    student: str | Path | None = None,
    target: str | Path | None = None,
    teacher_url: str | None = None,
    quant: str = "auto",
    until: str = "eval",
    prompts: str | Path | None = None,
    gpus: str | None = None,
    device: str = "auto",
    threads: int | None = None,
    gpu_layers: int | None = None,
    draft_gpu_layers: int | None = None,
) -> dict[str, Any]:
    """What `run` would make with these options, and why. Needs only the teacher's config.

    Returns the winner's `method`, `student`, `quant` and predicted `speedup`, whether it `fits`
    this machine, its `stages`, and all of the `candidates`. With `gpus`, such as "8xH100", the plan
    is for that machine.
    """
    placement = Placement(device, threads, gpu_layers, draft_gpu_layers)
    elsewhere = None if gpus is None else described(gpus, placement)
    placement = Placement() if elsewhere else placement  # this machine's GPUs are beside the point
    brief = brief_for(
        teacher,
        size,
        out,
        budget,
        tokens,
        method,
        student,
        target,
        quant,
        placement,
        teacher_url,
        until,
        read_prompts(prompts) if prompts else None,
    )
    return make_plan(brief, *candidates(brief), elsewhere)[1]
