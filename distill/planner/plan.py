"""The plan predicts every candidate's speed on a machine, and picks the winner."""

from dataclasses import replace
from math import log

from distill.decode import cost
from distill.decode.timing import Timings
from distill.eval.audition import Result, audition
from distill.export.convert import tensor_types
from distill.families.metadata import file_summary
from distill.families.shape import Shape
from distill.formats.plan import (
    FORMAT,
    MARGIN,
    OFF_THE_SHELF,
    Plan,
    PlannedMachine,
    Prediction,
    RunPrediction,
)
from distill.formats.quant import Q4_0, Q8_0
from distill.formats.record import Json
from distill.methods import METHODS, heads
from distill.methods.method import Candidate
from distill.planner import latency
from distill.planner.config import RunConfig
from distill.planner.duration import Schedule
from distill.planner.hardware import Hardware, this_machine
from distill.planner.latency import Option
from distill.planner.needs import needs, ways_out
from distill.planner.space import target_bytes
from distill.util.machine import free_memory
from distill.util.progress import progress
from distill.util.timed_choices import remembered
from distill.util.units import show_duration

_FIXED = ("convert", "prune", "export")  # No budget shortens these stages much.
_MOST_MEMORY = 0.8  # A target that takes a larger share is not loaded for an audition.


def make_plan(
    config: RunConfig, found: list[Candidate], notes: list[str], elsewhere: Hardware | None = None
) -> tuple[Candidate, Plan]:
    """It reads no weights, unless a GGUF of the target is already here."""
    teacher = config.teacher.shape
    heard = {} if elsewhere else _auditioned(config)
    found = [
        replace(one, agreement=heard[one.source.name].agreement)
        if one.source.name in heard
        else one
        for one in found
    ]
    quants = [config.quant] if config.quant else [Q8_0, Q4_0]
    ours = [Option(candidate, quant) for candidate in found for quant in quants]
    models = [one for method in METHODS.values() for one in method.off_the_shelf(config)]
    ready = [Option(one, Q8_0, ready=True) for one in models if one.source.name not in heard]
    if elsewhere:
        timings, rate = latency.estimated(config, ours + ready, elsewhere.processor)
    else:
        with progress("plan") as advance:
            advance(0, "timing the target and each kind of draft")
            timings, rate = latency.timed(config, ours + ready)
    hardware = elsewhere or this_machine(config.placement, config.folder)
    schedules = [Schedule(config, hardware, option.candidate, timings, rate) for option in ours]
    runs = []
    for option, schedule, share in zip(ours, schedules, timings.drafts, strict=False):
        needed = needs(schedule)
        agreement = _forecast(option, teacher, needed.teacher_tokens)
        prediction = _predict(option, agreement, share, timings)
        runs.append(RunPrediction(**dict(prediction), **dict(needed)))
    rows: list[Prediction] = [*runs]
    for option, share in zip(ready, timings.drafts[len(ours) :], strict=True):
        rows.append(_predict(option, option.candidate.agreement or 0, share, timings))
    rows += (_measured(name, result, timings) for name, result in heard.items())
    rows.sort(key=lambda row: -row.speedup)
    winner = max(range(len(runs)), key=lambda n: (not runs[n].reasons, runs[n].speedup))
    if config.tokens and not elsewhere:
        winner = _as_before(config, runs, winner)
    best = runs[winner]
    if untried := ", ".join(name for name in config.published if name not in heard):
        notes = [*notes, f"These heads may do as well, and were not tried: {untried}."]
    chosen = ours[winner].candidate
    caveats = filter(None, [chosen.method.caveat(chosen)])
    lookup = timings.speedup(0, 0)
    seconds = sum(stage.seconds for stage in best.stages)
    return chosen, Plan(
        **dict(best),
        format=FORMAT,
        name=config.teacher.name,
        fits=not best.reasons,
        ways_out=ways_out(schedules[winner]) if best.reasons else [],
        teacher=teacher.summary().model_copy(update={"family": config.teacher.family.name}),
        seconds=config.seconds if config.seconds and seconds < 1.02 * config.seconds else seconds,
        tokens_per_second=best.speedup / timings.step,
        lookup_speedup=lookup,
        machine=PlannedMachine(
            cpu=hardware.name,
            measured=not hardware.described,
            workers=hardware.workers,
            plain_tokens_per_second=1 / timings.step,
            verify=timings.verify,
            ceiling=cost.ceiling(timings.verify),
        ),
        candidates=rows,
        why=[
            *notes,
            *_why(best, rows, lookup, config.teacher.family.name),
            *caveats,
            *_too_short(config.seconds, best),
        ],
        auditioned=list(heard),
        rounded=schedules[winner].rounded,
        rounding_share=schedules[winner].rounding_share,
    )


def _auditioned(config: RunConfig) -> dict[str, Result]:
    """A sibling's agreement is easy to foresee, so it is tried only beside other drafts."""
    names = [*config.published, *(donor.name for donor in config.donors)]
    fits = config.placement.gpu_layers or target_bytes(config) < _MOST_MEMORY * free_memory()
    if not (names and config.loads_target and fits and (target := config.runnable)):
        return {}
    names += [config.sibling.name] if config.sibling else []
    return audition(target, names, config.placement, config.thinking)[0]


def _forecast(option: Option, teacher: Shape, tokens: int) -> float:
    """Predicts agreement after `tokens` of text, by rules of thumb from a few SmolLM2 runs."""
    method = option.candidate.method
    agreement = method.forecast(option.candidate, teacher, log(max(tokens, 1000) / 100_000))
    if 8 * option.quant.bytes_per_weight < 5:
        agreement -= method.loss_at_4_bits
    return max(agreement, 0.05)


def _predict(option: Option, agreement: float, share: float, timings: Timings) -> Prediction:
    return Prediction(
        method=OFF_THE_SHELF if option.ready else option.candidate.method.name,
        source=option.candidate.source.name,
        student=option.candidate.shape.summary(),
        quant=option.quant.name,
        **_figures(agreement, share, timings),
    )


def _measured(name: str, result: Result, timings: Timings) -> Prediction:
    return Prediction(
        method=OFF_THE_SHELF,
        source=name,
        student=file_summary(result.file),
        quant=next(iter(tensor_types(result.file))),
        **_figures(result.agreement, result.cost, timings),
    )


def _figures(agreement: float, share: float, timings: Timings) -> Json:
    return {
        "cost": share,
        "agreement": agreement,
        "draft_length": cost.best_length(timings.verify, share, agreement)[0],
        "speedup": timings.speedup(share, agreement),
    }


def _as_before(config: RunConfig, runs: list[RunPrediction], winner: int) -> int:
    """The same tokens must give the same draft, even where two candidates nearly tie."""
    if not (fitting := [number for number, run in enumerate(runs) if not run.reasons]):
        return winner
    names = [f"{runs[n].method} {runs[n].student.parameters} {runs[n].quant}" for n in fitting]
    teacher = config.teacher.shape.summary().to_json()
    question = ["plan", teacher, config.tokens, config.placement.conditions(), target_bytes(config)]
    return fitting[remembered(question, names, lambda: fitting.index(winner))]


def _too_short(budget: float | None, best: RunPrediction) -> list[str]:
    fixed = sum(stage.seconds for stage in best.stages if stage.stage in _FIXED)
    if not budget or fixed < budget / 2:
        return []
    return [
        f"Converting, cutting and exporting alone take about {show_duration(fixed)}, which leaves "
        f"too little of {show_duration(budget)} to learn from. Give a --budget several times that."
    ]


def _why(best: Prediction, rows: list[Prediction], lookup: float, architecture: str) -> list[str]:
    said = [
        f"{best.method} at {best.quant} should give {best.speedup:.2f}x: a guess costs "
        f"{best.cost:.2f} of a target step, and about {best.agreement:.0%} should be right."
    ]
    if (head := heads().get(best.method)) and (obstacle := head.stock_obstacle(architecture)):
        said.append(f"Only our decoder will run it: {obstacle}.")
    others = (row for row in rows if (row.method, row.source) != (best.method, best.source))
    if rival := next(others, None):
        name = f"{rival.method} ({rival.source})"
        if rival.speedup <= best.speedup:
            said.append(f"Next is {name}, at {rival.speedup:.2f}x.")
        elif isinstance(rival, RunPrediction) and rival.reasons:
            said.append(f"{name} would be faster, but {rival.reasons[0]}.")
        else:
            said.append(f"You may not need a run: {name} should give {rival.speedup:.2f}x.")
    if best.speedup < MARGIN * lookup:
        said.append(f"No draft model is likely to help here: lookup alone gives {lookup:.2f}x.")
    return said
