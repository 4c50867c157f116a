"""The plan: every candidate's predicted speed on a machine, and the winner."""

from typing import Any

from distill.decode import cost
from distill.eval.stock_estimate import best_length
from distill.methods.files import TARGET_QUANT
from distill.planner import forecast, pace
from distill.planner.brief import Brief
from distill.planner.candidates import Candidate
from distill.planner.duration import Clock
from distill.planner.hardware import Hardware, this_machine
from distill.planner.needs import needs, ways_out
from distill.planner.pace import Option
from distill.planner.space import target_bytes
from distill.util.timed_choices import remembered
from distill.util.units import show_duration

FORMAT = 1
QUANTS = ("Q8_0", "Q4_0")

Plan = dict[str, Any]

_FIXED = ("convert", "prune", "export")  # stages that no budget shortens much


def make_plan(
    brief: Brief, found: list[Candidate], notes: list[str], elsewhere: Hardware | None = None
) -> tuple[Candidate, Plan]:
    """Reads no weights, unless the target is a GGUF that is already here."""
    teacher, quants = brief.teacher.shape, [brief.quant] if brief.quant else QUANTS
    options = [Option(candidate, quant) for candidate in found for quant in quants]
    if sibling := brief.sibling:
        options.append(Option(Candidate("align", sibling.shape, sibling), TARGET_QUANT, True))
    timings, rate = (
        pace.reckoned(brief, options, elsewhere.processor)
        if elsewhere
        else pace.timed(brief, options)
    )
    hardware = elsewhere or this_machine(brief.placement, brief.folder)
    clocks = [Clock(brief, hardware, option.candidate, timings, rate) for option in options]
    rows = []
    for option, clock, share in zip(options, clocks, timings.drafts, strict=True):
        candidate, needed = option.candidate, {} if option.ready else needs(clock)
        agreement = (
            forecast.off_the_shelf(teacher, candidate.shape)
            if option.ready
            else forecast.agreement(candidate, teacher, needed["teacher_tokens"], option.quant)
        )
        rows.append({
            "method": "off the shelf" if option.ready else candidate.method,
            "source": candidate.source.name,
            "student": candidate.shape.summary(),
            "quant": option.quant,
            "cost": share,
            "agreement": agreement,
            "draft_length": best_length(timings.verify, share, agreement)[0],
            "speedup": cost.expected_speedup(timings.verify, share, agreement),
            **needed,
        })  # fmt: skip
    ours = [i for i, option in enumerate(options) if not option.ready]
    winner = max(ours, key=lambda i: (not rows[i]["reasons"], rows[i]["speedup"]))
    if brief.tokens and not elsewhere:
        winner = _as_before(brief, {i: rows[i] for i in ours if not rows[i]["reasons"]}, winner)
    best, lookup = rows[winner], cost.expected_speedup(timings.verify, 0, 0)
    rows.sort(key=lambda row: -row["speedup"])
    fixed = sum(stage["seconds"] for stage in best["stages"] if stage["stage"] in _FIXED)
    seconds = sum(stage["seconds"] for stage in best["stages"])
    within_budget = brief.seconds and seconds < 1.02 * brief.seconds
    return options[winner].candidate, {
        "format": FORMAT,
        "name": brief.teacher.name,
        **best,
        "fits": not best["reasons"],
        "ways_out": ways_out(clocks[winner]) if best["reasons"] else [],
        "teacher": {"family": brief.teacher.family.name, **teacher.summary()},
        "seconds": brief.seconds if within_budget else seconds,
        "tokens_per_second": best["speedup"] / timings.step,
        "lookup_speedup": lookup,
        "machine": {
            "cpu": hardware.name,
            "measured": not hardware.described,
            "workers": hardware.workers,
            "plain_tokens_per_second": 1 / timings.step,
            "verify": timings.verify,
            "ceiling": cost.ceiling(timings.verify),
        },
        "candidates": rows,
        "why": [*notes, *_why(best, rows, lookup), *_too_short(brief.seconds, fixed)],
    }


def _as_before(brief: Brief, fitting: dict[int, dict[str, Any]], winner: int) -> int:
    """The same tokens must give the same draft, even where two candidates nearly tie."""
    if not fitting:
        return winner
    names = [f"{r['method']} {r['student']['parameters']} {r['quant']}" for r in fitting.values()]
    teacher = brief.teacher.shape.summary()
    question = ["plan", teacher, brief.tokens, repr(brief.placement), target_bytes(brief)]
    return [*fitting][remembered(question, names, lambda: [*fitting].index(winner))]


def _too_short(budget: float | None, fixed: float) -> list[str]:
    if not budget or fixed < budget / 2:
        return []
    return [
        f"Converting, cutting and exporting alone take about {show_duration(fixed)}, which leaves "
        f"too little of {show_duration(budget)} to learn from. Give a --budget several times that."
    ]


def _why(best: dict[str, Any], rows: list[dict[str, Any]], lookup: float) -> list[str]:
    said = [
        f"{best['method']} at {best['quant']} should give {best['speedup']:.2f}x: a guess costs "
        f"{best['cost']:.2f} of a target step, and about {best['agreement']:.0%} should be right."
    ]
    others = (r for r in rows if (r["method"], r["source"]) != (best["method"], best["source"]))
    if rival := next(others, None):
        name = f"{rival['method']} ({rival['source']})"
        if rival["speedup"] <= best["speedup"]:
            said.append(f"Next is {name}, at {rival['speedup']:.2f}x.")
        elif rival.get("reasons"):
            said.append(f"{name} would be faster, but {rival['reasons'][0]}.")
        else:
            said.append(f"You may not need a run: {name} should give {rival['speedup']:.2f}x.")
    if best["speedup"] < 1.02 * lookup:
        said.append(f"No draft model is likely to help here: lookup alone gives {lookup:.2f}x.")
    return said
