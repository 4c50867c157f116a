import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from distill.errors import DistillError, require_extra
from distill.eval.measure import Trial
from distill.export.convert import check_quant
from distill.hub import locate
from distill.job import Job
from distill.llamacpp import gpu_layers_for
from distill.machine import Placement
from distill.models import short_name
from distill.plan import student_shape
from distill.progress import note
from distill.prompts import Prompt, built_in_prompts, read_prompts
from distill.rundir import STAGES, RunDir
from distill.units import parse_count, parse_duration, show_count
from distill.weights import Weights, open_gguf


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
    quant: str = "Q8_0",
    against: Sequence[str | Path] = (),
    until: str = "eval",
    prompts: str | Path | None = None,
    device: str = "auto",
    threads: int | None = None,
    gpu_layers: int | None = None,
    draft_gpu_layers: int | None = None,
    context: int = 4096,
    seed: int = 0,
) -> dict[str, Any]:
    """Makes a draft for `teacher` in the folder `out`, measures it, and returns the report.

    The run is sized by `budget` (wall-clock; 30 minutes by default) or by `tokens` for the teacher
    to write. The same call resumes an interrupted run. Stopped early by `until`, the report holds
    only `run`.
    """
    _check_choices(method, size, student, until, budget, tokens)
    quant, placement = check_quant(quant), Placement(device, threads, gpu_layers, draft_gpu_layers)
    for layers in (gpu_layers, draft_gpu_layers):
        gpu_layers_for(device, layers)
    folder = Path(out or Path("runs", short_name(teacher).removesuffix(".gguf")))
    measuring = read_prompts(Path(prompts)) if prompts else built_in_prompts()
    weights = Weights(locate(teacher, weights=False), str(teacher))
    start = Weights(locate(student, weights=False), str(student)) if student else None
    if start and start.shape.parameters >= weights.shape.parameters:
        raise DistillError(f"{student} is not smaller than {teacher}. Give a smaller --student.")
    trial = Trial(context=context, seed=seed)
    job = Job(
        teacher=weights,
        target=_target_file(target) if target else weights.path if weights.gguf else None,
        start=start,
        shape=start.shape
        if start
        else student_shape(weights.family, weights.shape, size or "25%", k_quant="_K" in quant),
        data=_training_prompts(data, measuring),
        prompts=measuring,
        rivals=list(map(str, against)),
        seconds=None if tokens is not None else parse_duration("30m" if budget is None else budget),
        tokens=None if tokens is None else parse_count(tokens),
        quant=quant,
        trial=replace(
            trial, max_tokens=min(trial.max_tokens, context // 3, weights.shape.context // 3)
        ),
        placement=placement,
    )
    job.require_room(folder)
    require_extra("train", "making a draft")
    job = job.with_vocabularies_checked()
    job.fetch_weights()
    began = time.monotonic()

    from distill.compute.device import open_device
    from distill.pipeline import Pipeline

    open_device(placement)
    with RunDir.open(folder, job.settings(), job.fingerprints(), time.monotonic() - began) as state:
        note(
            f"Making a draft of {show_count(job.shape.parameters)} parameters for {teacher} "
            f"({show_count(weights.shape.parameters)}) in {folder}"
        )
        return Pipeline(job, state).run(until)


def _check_choices(
    method: str, size: object, student: object, until: str, budget: object, tokens: object
) -> None:
    for wrong, message in (
        (
            method not in ("auto", "prune", "align"),
            f"--method {method} is unknown. Use auto, prune or align.",
        ),
        (
            method == "align" and not student,
            "--method align needs a model to align. Add --student MODEL.",
        ),
        (
            method == "prune" and student,
            "--method prune cuts the teacher. Drop --student, or use --method align.",
        ),
        (student and size, "a --student keeps its own size. Drop --size."),
        (until not in STAGES, f"--until {until} is unknown. Use one of: {', '.join(STAGES)}."),
        (None not in (budget, tokens), "--budget and --tokens both size the run. Give only one."),
    ):
        if wrong:
            raise DistillError(message)


def _target_file(target: str | Path) -> Path:
    if not (path := Path(target).expanduser()).is_file():
        raise DistillError(f"--target {target} is not a file. Give the GGUF that you will run.")
    open_gguf(path)
    return path


def _training_prompts(data: Sequence[str | Path], measuring: list[Prompt]) -> list[Prompt]:
    measured = {repr(prompt.messages) for prompt in measuring}
    rows = [prompt for file in data for prompt in read_prompts(Path(file))]
    kept = [prompt for prompt in rows if repr(prompt.messages) not in measured]
    if len(kept) < len(rows):
        note(f"Left {len(rows) - len(kept)} prompts out of training, because they are measured on.")
    return kept
