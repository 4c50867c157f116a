from pathlib import Path
from typing import Any

from distill.data.prompts import read_prompts
from distill.llamacpp import place
from distill.planner.candidates import candidates
from distill.planner.config import run_config
from distill.planner.hardware import described
from distill.planner.plan import make_plan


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
    n_cpu_moe: int = 0,
    cache_type: str = "f16",
    thinking: bool | None = None,
) -> dict[str, Any]:
    """Says what `run` would make with these options, and why.

    It needs only a config. Where a GGUF of the target is here, it also tries donors on its text.

    Returns the winner's `method`, `student`, `quant` and predicted `speedup`, whether it `fits`
    this machine, its `stages`, and all of the `candidates`. With `gpus`, such as "8xH100", the plan
    is for that machine.
    """
    arguments = dict(locals())
    if gpus is None:
        elsewhere = None
        placement = place(device, threads, gpu_layers, draft_gpu_layers, n_cpu_moe, cache_type)
    else:  # This machine's own GPUs are beside the point.
        elsewhere = described(gpus, threads, gpu_layers)
        placement = place(device, threads, 0, 0)
    given = read_prompts(prompts) if prompts else None
    config = run_config(**arguments, measured=given, placement=placement)
    return make_plan(config, *candidates(config), elsewhere)[1].to_json()
