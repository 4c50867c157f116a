"""The plan: every candidate's predicted speed on this machine, and the winner."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any

from distill import cost, machine, plan
from distill.budget import GENERATE_UNTIL
from distill.eval.drafting import drafter_for
from distill.eval.stock_estimate import best_length
from distill.eval.timing import ROOM, Timings, time_steps
from distill.families.eagle3 import HeadShape
from distill.hub import cache_home
from distill.llamacpp import Context, Model, gpu_layers_for
from distill.models import TARGET_QUANT
from distill.planner import forecast
from distill.planner.brief import Brief
from distill.planner.candidates import Candidate
from distill.planner.stand_in import reduced, stand_in, weights_read
from distill.rundir import stored_run
from distill.shape import Shape

FORMAT = 1
QUANTS = ("Q8_0", "Q4_0")

Plan = dict[str, Any]

_MOST_TARGET, _MOST_DRAFT = 1 << 30, 1 << 28  # parameters; beyond these, time goes by size
_TEXT = 160  # tokens of context while timing


@dataclass(frozen=True)
class _Option:
    candidate: Candidate
    quant: str
    ready: bool = False  # off the shelf


def make_plan(brief: Brief, found: list[Candidate], notes: list[str]) -> tuple[Candidate, Plan]:
    """Reads no weights, unless the target is a GGUF that is already here."""
    teacher, quants = brief.teacher.shape, [brief.quant] if brief.quant else QUANTS
    options = [_Option(candidate, quant) for candidate in found for quant in quants]
    if sibling := brief.sibling:
        options.append(_Option(Candidate("align", sibling.shape, sibling), TARGET_QUANT, True))
    timings, rate = _time(brief, options)

    def tokens(candidate: Candidate) -> int:
        return brief.tokens or round(rate * (brief.seconds or 0) * GENERATE_UNTIL[candidate.method])

    rows = []
    for option, share in zip(options, timings.drafts, strict=True):
        candidate = option.candidate
        agreement = (
            forecast.off_the_shelf(teacher, candidate.shape)
            if option.ready
            else forecast.agreement(candidate, teacher, tokens(candidate), option.quant)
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
            **({} if option.ready else _needs(brief, candidate, tokens(candidate))),
        })  # fmt: skip
    ours = [i for i, option in enumerate(options) if not option.ready]
    winner = max(ours, key=lambda i: (not rows[i]["reasons"], rows[i]["speedup"]))
    best, chosen = rows[winner], options[winner].candidate
    lookup = cost.expected_speedup(timings.verify, 0, 0)
    rows.sort(key=lambda row: -row["speedup"])
    return chosen, {
        "format": FORMAT,
        "name": brief.teacher.name,
        **best,
        "fits": not best["reasons"],
        "teacher": {"family": brief.teacher.family.name, **teacher.summary()},
        "seconds": brief.seconds or tokens(chosen) / rate / GENERATE_UNTIL[chosen.method],
        "tokens_per_second": best["speedup"] / timings.step,
        "lookup_speedup": lookup,
        "machine": {
            "cpu": machine.describe(),
            "plain_tokens_per_second": 1 / timings.step,
            "verify": timings.verify,
            "ceiling": cost.ceiling(timings.verify),
        },
        "candidates": rows,
        "why": [*notes, *_why(best, rows, lookup)],
    }


def _time(brief: Brief, options: list[_Option]) -> tuple[Timings, float]:
    """Also how many tokens the teacher should write in a second: as many as it reads."""
    teacher, placement = brief.teacher, brief.placement
    threads, size = placement.thread_count, _TEXT + ROOM
    layers, draft_layers = (
        gpu_layers_for(placement.device, asked)
        for asked in (placement.gpu_layers, placement.draft_gpu_layers)
    )
    cache_home().mkdir(parents=True, exist_ok=True)  # the system's own folder may be in memory
    with tempfile.TemporaryDirectory(dir=cache_home()) as scratch:
        folder, shape = Path(scratch), teacher.shape
        if brief.target and brief.target.stat().st_size < machine.free_memory() // 2:
            model = Model(brief.target, gpu_layers=layers)
        else:
            shape = reduced(shape, _MOST_TARGET)
            model = stand_in(teacher.family, shape, TARGET_QUANT, folder, layers)
        target, scale = (
            Context(model, size, threads),
            weights_read(teacher.shape) / weights_read(shape),
        )
        drafters, scales = [], []
        for option in options:
            whole = option.candidate.shape
            if isinstance(whole, HeadShape):
                small: Shape = plan.head_shape(replace(shape, vocab=model.vocab_size))
            else:
                small = reduced(whole, _MOST_DRAFT)
            draft = stand_in(option.candidate.family, small, option.quant, folder, draft_layers)
            drafters.append(drafter_for(target, draft, size, threads))
            scales.append(weights_read(whole) / weights_read(small) / scale)
        text = [1] * max(target.size - ROOM, 1)
        target.feed(text[:1], 0)  # the first pass pages the weights in
        began = perf_counter()
        target.feed(text[1:], 0)
        rate = len(text) / (perf_counter() - began) / scale
        timed = time_steps(target, drafters)
    drafts = [share * factor for share, factor in zip(timed.drafts, scales, strict=True)]
    return Timings(timed.step * scale, timed.verify, drafts), rate


def _needs(brief: Brief, candidate: Candidate, tokens: int) -> dict[str, Any]:
    teacher, student = brief.teacher.shape, candidate.shape
    free = machine.free_disk(brief.folder)
    cache, bound = plan.cache_bytes(tokens, candidate.features, free)
    memory = plan.run_memory(teacher, student)
    disk = cache + plan.run_disk(teacher, student, tokens, converts=brief.target is None)
    lacking = [
        machine.lacking(memory, machine.free_memory(), "memory"),
        None if stored_run(brief.folder) else machine.lacking(disk, free, "disk"),
    ]
    return {
        "teacher_tokens": tokens,
        "cache_bytes": cache,
        "cache_limit_bytes": bound,
        "memory_bytes": memory,
        "disk_bytes": disk,
        "reasons": [reason for reason in lacking if reason],
    }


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
