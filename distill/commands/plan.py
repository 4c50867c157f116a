from typing import Any

from distill.data.prompts import read_prompts
from distill.data.split import Data
from distill.llamacpp import place
from distill.options import PlanOptions, command, listed
from distill.planner.candidates import candidates
from distill.planner.config import run_config
from distill.planner.hardware import described
from distill.planner.plan import make_plan


@command(PlanOptions)
def plan_run(options: PlanOptions) -> dict[str, Any]:
    """Says what `run` would make with these options, and why.

    Of a transformers model it needs only the config. Where a GGUF of the target is here, it also
    tries donors and heads on its text.

    Returns the winner's `method`, `student`, `quant` and predicted `speedup`, whether it `fits`
    this machine, its `stages`, and all of the `candidates`. With `gpus`, such as "8xH100", the plan
    is for that machine.
    """
    elsewhere = None
    if options.gpus is not None:  # This machine's own GPUs are beside the point.
        elsewhere = described(options.gpus, options.threads, options.gpu_layers)
    placement = place(options.device, options.threads, 0, 0) if elsewhere else options.place()
    prompts = read_prompts(options.prompts) if options.prompts else None
    config = run_config(options, placement, Data(listed(options.data), prompts or ()), prompts)
    return make_plan(config, *candidates(config), elsewhere)[1].to_json()
