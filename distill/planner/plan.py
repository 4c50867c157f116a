"""The plan predicts every candidate's speed on a machine, and picks the winner."""

from dataclasses import replace
from math import log

from distill.decode import cost
from distill.decode.timing import Timings
from distill.eval.audition import Audition, Result, audition
from distill.export.convert import tensor_types
from distill.families.metadata import file_summary
from distill.families.shape import Shape
from distill.formats.plan import (
    FORMAT,
    OFF_THE_SHELF,
    Plan,
    PlannedMachine,
    Prediction,
    RunPrediction,
)
from distill.formats.quant import Q4_0, Q8_0
from distill.formats.record import Json
from distill.methods import METHODS
from distill.methods.method import Candidate
from distill.planner import latency
from distill.planner.config import RunConfig
from distill.planner.duration import Schedule
from distill.planner.hardware import Hardware, this_machine
from distill.planner.latency import Option
from distill.planner.needs import needs, ways_out
from distill.planner.own_text import for_the_plan
from distill.planner.reasons import why
from distill.planner.space import target_bytes
from distill.planner.text import WRITERS_WORTH
from distill.util.progress import progress
from distill.util.timed_choices import remembered
from distill.util.units import show_budget, show_count, show_duration

_FIXED = ("convert", "prune", "export")  # No budget shortens these stages much.
_BUDGETS = [3600.0 * hours for hours in (1, 2, 4, 8, 12, 24, 48, 96, 168, 336)]
# Those stages take at most this share of a budget, and the teacher gives so many tokens.
_OF_USE, _WELL_SPENT = (0.5, 4000), (0.25, 50_000)
_USUALLY_SHARED = 0.1  # of the pairs of tokens, among answers to general prompts


def make_plan(
    config: RunConfig, found: list[Candidate], notes: list[str], elsewhere: Hardware | None = None
) -> tuple[Candidate, Plan]:
    """It reads no weights, unless a GGUF of the target is already here."""
    teacher = config.teacher.shape
    tried = Audition({}) if elsewhere else _auditioned(config)
    narrowness = max(tried.shared_pairs - _USUALLY_SHARED, 0) if config.examples else 0
    if heard := tried.results:  # A donor that could not be loaded for that can't be trained either.
        lost = {donor.name for donor in config.donors} - heard.keys()
        config = replace(config, donors=tuple(d for d in config.donors if d.name not in lost))
        found = [one for one in found if one.source.name not in lost]
    found = [
        replace(one, agreement=heard[one.source.name].agreement)
        if one.source.name in heard
        else one
        for one in found
    ]
    quants = [config.quant] if config.quant else [Q8_0, Q4_0]
    hardware = elsewhere or this_machine(config.placement, config.folder)
    found = _worth_weighing(config, hardware, found)
    ours = [Option(candidate, quant) for candidate in found for quant in quants]
    models = [one for method in METHODS.values() for one in method.off_the_shelf(config)]
    ready = [Option(one, Q8_0, ready=True) for one in models if one.source.name not in heard]
    timings, rate, is_timed = _timings(config, hardware, ours, ready)

    def weighed(config: RunConfig) -> tuple[list[Schedule], list[RunPrediction], int]:
        schedules = [Schedule(config, hardware, o.candidate, timings, rate, is_timed) for o in ours]
        each = zip(ours, schedules, timings.drafts, strict=False)
        runs = [_run(*own, narrowness) for own in each]
        fitting = [number for number, run in enumerate(runs) if not run.reasons] or range(len(runs))
        winner = fitting[cost.fastest([runs[number] for number in fitting])]
        return schedules, runs, winner

    schedules, runs, winner = weighed(config)
    proposed = None
    for budget in _BUDGETS if config.is_open_ended else ():
        best = runs[winner]
        if best.reasons or _serves(best, schedules[winner], is_proposed=bool(proposed)):
            break
        schedules, runs, winner = weighed(config := replace(config, seconds=(proposed := budget)))
    rows: list[Prediction] = [*runs]
    for option, share in zip(ready, timings.drafts[len(ours) :], strict=True):
        rows.append(_predict(option, option.candidate.agreement or 0, share, timings))
    rows += (_measured(name, result, timings) for name, result in heard.items())
    rows = cost.fastest_first(rows)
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
            measured=is_timed,
            too_small=not (is_timed or hardware.described),
            workers=hardware.workers,
            plain_tokens_per_second=1 / timings.step,
            verify=timings.verify,
            ceiling=cost.ceiling(timings.verify),
        ),
        candidates=rows,
        why=[
            *notes,
            *why(best, rows, lookup, config.teacher.family.name),
            *caveats,
            *_length(config.seconds, best, is_proposed=bool(proposed)),
        ],
        auditioned=list(heard),
        writer=writer.name if (writer := schedules[winner].text.writer) else None,
        proposed_budget=proposed,
        rounded=schedules[winner].rounded,
        rounding_share=schedules[winner].rounding_share,
    )


def _worth_weighing(
    config: RunConfig, hardware: Hardware, found: list[Candidate]
) -> list[Candidate]:
    """Leaves out a last resort if another head suits the teacher and fits the machine."""
    usual = [one for one in found if not one.method.last_resort]
    if len(usual) == len(found):
        return found
    rough, rate = latency.estimated(config, [], hardware.processor)
    heads = (Schedule(config, hardware, one, rough, rate) for one in usual if one.features)
    return usual if any(not needs(head).reasons for head in heads) else found


def _timings(
    config: RunConfig, hardware: Hardware, ours: list[Option], ready: list[Option]
) -> tuple[Timings, float, bool]:
    """Gives the target's reading rate too, and whether they were timed.

    A draft that does not fit, even with little text, keeps its estimate.
    """
    options = ours + ready
    rough, rate = latency.estimated(config, options, hardware.processor)
    if hardware.described:
        return rough, rate, False
    least = replace(config, seconds=None, tokens=config.tokens or 1)
    schedules = (Schedule(least, hardware, option.candidate, rough, rate) for option in ours)
    fitting = [number for number, one in enumerate(schedules) if not needs(one).reasons]
    if not fitting:
        return replace(rough, on_gpu=bool(hardware.gpu_layers)), rate, False
    fitting += range(len(ours), len(options))
    with progress("plan") as advance:
        advance(0, "timing the target and each kind of draft")
        timings, rate = latency.timed(config, [options[number] for number in fitting])
    costs = dict(enumerate(rough.drafts)) | dict(zip(fitting, timings.drafts, strict=True))
    return replace(timings, drafts=[*costs.values()]), rate, True


def _run(option: Option, schedule: Schedule, share: float, narrowness: float) -> RunPrediction:
    """A draft learns what the answers to a narrow task have in common. A donor's rule has that."""
    needed = needs(schedule)
    worth = WRITERS_WORTH if schedule.text.writer else 1
    agreement = _forecast(option, schedule.config.teacher.shape, worth * needed.teacher_tokens)
    if option.candidate.source not in schedule.config.donors:
        agreement += (1 - agreement) * narrowness
    return RunPrediction(
        **dict(_predict(option, agreement, share, schedule.timings)), **dict(needed)
    )


def _auditioned(config: RunConfig) -> Audition:
    if not ((names := config.audition) and (target := config.loadable)):
        return Audition({})
    return audition(target, names, config.placement, config.thinking, for_the_plan(config))


def _forecast(option: Option, teacher: Shape, tokens: float) -> float:
    """Predicts agreement after `tokens` of text, by the method's rule of thumb."""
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


def _fixed_seconds(run: RunPrediction) -> float:
    return sum(stage.seconds for stage in run.stages if stage.stage in _FIXED)


def _serves(run: RunPrediction, schedule: Schedule, *, is_proposed: bool) -> bool:
    """The usual budget stands unless it is of no use. A longer one should be well spent."""
    budget = schedule.config.seconds or 0
    share, tokens = _WELL_SPENT if is_proposed else _OF_USE
    is_long_enough = max(_fixed_seconds(run) / share, schedule.least_seconds) <= budget
    return is_long_enough and run.teacher_tokens >= tokens


def _length(budget: float | None, best: RunPrediction, *, is_proposed: bool) -> list[str]:
    fixed = _fixed_seconds(best)
    said = f"Converting, cutting and exporting alone take about {show_duration(fixed)}"
    if budget and is_proposed:
        text = f"{show_count(best.teacher_tokens)} tokens of text"
        return [
            f"{said}. 30 minutes are too few, so this plan is for {show_budget(budget)}: {text}."
        ]
    if not budget or best.reasons or fixed < budget / 2:
        return []
    return [
        f"{said}, which leaves too little of {show_duration(budget)} to learn from. "
        "Give a --budget several times that."
    ]
