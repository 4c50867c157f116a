import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from distill.data.prompts import built_in_prompts, read_prompts
from distill.data.split import Data
from distill.eval.measure import EvalConfig
from distill.export.cached import as_gguf
from distill.export.tokenizer import tokenizer_of
from distill.formats.rundir import RunDir, stored_run
from distill.llamacpp import place
from distill.pipeline.job import Job, decide
from distill.pipeline.privacy import kept_private
from distill.pipeline.sources import Sources
from distill.pipeline.upgrading import upgrade
from distill.planner.config import run_config
from distill.util.errors import DistillError, require_extra
from distill.util.machine import under_torchrun
from distill.util.progress import note
from distill.util.units import show_count

_MOST_ACCUMULATED = 4096


def run(
    teacher: str | Path,
    *,
    size: str | int | None = None,
    out: str | Path | None = None,
    data: Sequence[str | Path] = (),
    budget: str | float | None = None,
    tokens: str | int | None = None,
    method: str = "auto",
    student: str | Path | None = None,
    target: str | Path | None = None,
    teacher_url: str | None = None,
    teacher_model: str | None = None,
    quant: str = "auto",
    against: Sequence[str | Path] = (),
    accumulate: int | None = None,
    until: str = "eval",
    prompts: str | Path | None = None,
    device: str = "auto",
    threads: int | None = None,
    gpu_layers: int | None = None,
    draft_gpu_layers: int | None = None,
    n_cpu_moe: int = 0,
    cache_type: str = "f16",
    context: int = 4096,
    seed: int = 0,
    thinking: bool | None = None,
    confirm: Callable[[str], bool] | None = None,
) -> dict[str, Any]:
    """Makes a draft for `teacher` in the folder `out`, measures it, and returns the report.

    The run is sized by `budget` (wall-clock; 30 minutes by default) or by `tokens` for the teacher
    to write. The same call resumes an interrupted run, and a larger `budget` or `tokens` carries a
    finished one further. Stopped early by `until`, the report holds only `run`. With `teacher_url`,
    an OpenAI-compatible server of the teacher writes the text; `teacher_model` picks among its
    models. If the plan expects no gain, `confirm` is asked whether to go on.

    Under torchrun the workers share generating and training. All but the first return `{}`.
    """
    options = dict(locals())
    placement = place(device, threads, gpu_layers, draft_gpu_layers, n_cpu_moe, cache_type)
    if under_torchrun():
        require_extra("train", "making a draft")
        from distill.compute import distributed

        if distributed.world_size() == 1:  # not yet joined
            return distributed.lead_or_follow(lambda: run(**options), placement) or {}
    if accumulate is not None and not 1 <= accumulate <= _MOST_ACCUMULATED:
        raise DistillError(f"--accumulate is {accumulate}. Give 1 to {_MOST_ACCUMULATED} batches.")
    given = read_prompts(prompts) if prompts else None
    config = run_config(**options, measured=given, placement=placement)
    stored = stored_run(config.folder)
    eval_config = EvalConfig(context=context, seed=seed, thinking=thinking)
    spare = stored.held_out_rows if stored else 0 if given else None
    sources = Sources((data,) if isinstance(data, str | Path) else tuple(data), prompts)
    rows = Data(sources.data, given or built_in_prompts(), spare)
    if stored and spare and stored.fingerprints.data != rows.fingerprint:
        # If the run may go on, other rows would be held out now, which it may have trained on.
        rows = Data(sources.data, given or built_in_prompts(), 0)
    held_out = rows.held_out
    began = time.monotonic()
    config, candidate, plan = decide(config, stored)
    if config.donors and config.converts and not (stored or config.runnable):
        # The run fits, so the teacher is worth fetching, and the donors can be tried on its text.
        require_extra("train", "making a draft")
        planning = time.monotonic() - began
        if config.teacher.fetch():
            return run(**options)
        began = time.monotonic() - planning
        as_gguf(config.teacher.name)
        config, candidate, plan = decide(config, stored)
    planning = time.monotonic() - began
    if not (stored or plan.gains):
        note(f"The plan expects no gain from a run. {' '.join(plan.why)}")
        if confirm and not confirm("Run it anyway?"):
            raise DistillError("the run was not started. Try distill serve with --draft auto.")
    longest = min(eval_config.max_tokens, context // 3, config.teacher.shape.context // 3)
    job = Job(
        config=config,
        candidate=candidate,
        plan=plan,
        sources=sources,
        data=rows,
        prompts=given or held_out or built_in_prompts(),
        rivals=list(map(str, against)),
        eval_config=replace(eval_config, max_tokens=longest),
        accumulate=accumulate,
    )
    require_extra("train", "making a draft")
    if teacher_url and not stored:
        from distill.generate.endpoint import Endpoint, Server

        server = Server(teacher_url, config.teacher.name, teacher_model)
        Endpoint(server, tokenizer_of(config.target or teacher))  # before any download
    job = job.with_vocabularies_checked()
    if job.fetch_weights():
        return run(**options)
    state = job.new_state()  # Like a download, the first hashing is not charged to the budget.
    began = time.monotonic() - planning

    from distill.compute.device import open_device
    from distill.pipeline.pipeline import Pipeline

    open_device(placement)
    with RunDir.open(
        config.folder, state, time.monotonic() - began, partial(upgrade, job)
    ) as folder:
        job = replace(job, cache_key=folder.state.cache_key)
        note(
            f"Making a draft of {show_count(candidate.shape.parameters)} parameters for {teacher} "
            f"({show_count(config.teacher.shape.parameters)}) in {config.folder}"
        )
        note(f"Plan: {' '.join(plan.why)}")
        if held_out:
            note(f"{len(held_out)} rows of --data are held out of training, to measure on.")
        with kept_private(job):
            return Pipeline(job, folder).run().to_json()
