"""Says in words why the plan picks its winner, and what to expect of it."""

from distill.formats.plan import MARGIN, OFF_THE_SHELF, Prediction, RunPrediction
from distill.methods import heads


def why(best: Prediction, rows: list[Prediction], lookup: float, architecture: str) -> list[str]:
    """The fastest of the `rows` comes first. Every speed-up includes what lookup gives."""
    name = f"{best.method} at {best.quant}"
    figures = (
        f"a guess costs {best.cost:.2f} of a target step, and about {best.agreement:.0%} should "
        "be right."
    )
    others = (row for row in rows if (row.method, row.source) != (best.method, best.source))
    rival = next(others, None)
    obstacle = (head := heads().get(best.method)) and head.stock_obstacle(architecture)
    limits = [f"Only our decoder will run it: {obstacle}."] if obstacle else []
    if best.speedup >= MARGIN * lookup:
        said = [f"{name} should give {best.speedup:.2f}x: {figures}"]
    elif rival and rival.speedup >= MARGIN * lookup:
        said = [f"{name} should add nothing to the {lookup:.2f}x that lookup gives: {figures}"]
    else:
        return [
            f"No draft model is likely to help here: lookup alone gives {lookup:.2f}x. "
            f"With {name}, the best run, {figures}",
            *limits,
        ]
    said += limits
    ready = next((row for row in rows if row.method == OFF_THE_SHELF), None)
    if ready and MARGIN * ready.speedup >= best.speedup:
        enough = (
            f"You may not need a run: {ready.source} should give {ready.speedup:.2f}x untrained"
        )
        return [*said, f"{enough}, which is already as good as a run would make it."]
    return [*said, _beside(best, rival)] if rival else said


def _beside(best: Prediction, rival: Prediction) -> str:
    name = f"{rival.method} ({rival.source})"
    if rival.speedup > best.speedup and isinstance(rival, RunPrediction) and rival.reasons:
        return f"{name} would be faster, but {rival.reasons[0]}."
    return f"Next is {name}, at {rival.speedup:.2f}x."
