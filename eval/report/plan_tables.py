"""Gives a plan's tables as rows of text."""

from distill.eval.report.tables import Rows
from distill.formats.plan import Plan, RunPrediction, StageNeeds
from distill.methods import METHODS
from distill.util.units import show_bytes, show_count, show_duration, show_rate

_BASES = {"measured": "a measured rate", "estimated": "an estimate", "budget": "the budget"}


def candidates_table(plan: Plan) -> Rows:
    rows = [["method", "from", "parameters", "type", "cost", "agree", "length", "speed-up", "fits"]]
    for row in plan.candidates:
        rows.append([
            row.method,
            row.source,
            show_count(row.student.parameters),
            row.quant,
            f"{row.cost:.2f}",
            f"{row.agreement:.2f}",
            str(row.draft_length),
            f"{row.speedup:.2f}x",
            "no" if isinstance(row, RunPrediction) and row.reasons else "yes",
        ])  # fmt: skip
    return [*rows, ["lookup", *[""] * 6, f"{plan.lookup_speedup:.2f}x", "yes"]]


def conditions(plan: Plan) -> str:
    machine = plan.machine
    source = "timed on" if machine.measured else "estimated from the data sheet of"
    if machine.too_small:
        source = "estimated without timing, since no run fits"
    basis = "Agreement is an estimate from other models' runs."
    if plan.auditioned:
        basis = (
            f"Agreement was measured on the teacher's text for {', '.join(plan.auditioned)}, and "
            "is otherwise an estimate from other models' runs."
        )
    return (
        f"Cost is one guess, in target steps, {source} {machine.cpu}. Plain decoding gives "
        f"{show_rate(machine.plain_tokens_per_second)} tokens a second there, and a free, perfect "
        f"draft {machine.ceiling:.1f}x that. {basis}"
    )


def stages_table(plan: Plan) -> Rows:
    sizes = {"memory_bytes": "memory", "gpu_bytes": "each GPU", "disk_bytes": "disk"}
    sizes = {key: title for key, title in sizes.items() if getattr(plan, key)}
    rows = [["stage", *sizes.values(), "tokens", "time", "time is from"]]

    def size_cells(needs: Plan | StageNeeds) -> list[str]:
        return [show_bytes(size) if (size := getattr(needs, key)) else "" for key in sizes]

    for stage in plan.stages:
        tokens = show_count(stage.tokens) if stage.tokens else ""
        time = (
            [show_duration(stage.seconds), _BASES[stage.basis]]
            if stage.stage != "download"
            else ["", ""]
        )
        title = METHODS[plan.method].title_of(stage.stage)
        rows.append([title, *size_cells(stage), tokens, *time])
    rows.append(["in all", *size_cells(plan), "", show_duration(plan.seconds), ""])
    return rows


def stages_bases(plan: Plan) -> list[str]:
    title_of = METHODS[plan.method].title_of
    return [f"{title_of(stage.stage):<10} {stage.how}" for stage in plan.stages if stage.how]


def stages_conditions(plan: Plan) -> str:
    machine = plan.machine
    unknown = (
        f" This is for {machine.workers} workers. Compare memory and disk with your machine's."
    )
    limit = show_bytes(plan.cache_limit_bytes)
    states = f" The head's states are kept up to {limit}, and any others are read as it trains."
    return (
        "Memory and disk are estimates of each stage's peak, and disk counts what earlier stages "
        f"left. The teacher's text is {show_bytes(plan.cache_bytes)} of it."
        + (states if plan.cache_limit_bytes else "")
        + ("" if machine.measured or machine.too_small else unknown)
    )
