"""Shows how a run's draft was trained, or those of several runs side by side."""

from collections.abc import Iterator
from typing import NamedTuple

from distill.eval.report.plots import Plot, Points
from distill.formats.report import Report, Training
from distill.formats.run import Trained
from distill.util.units import show_count, show_duration

_STEP = "for a greedy chain of three guesses"
_CURVES = {
    "loss": ("Training loss", "Each point is the mean of some steps."),
    "agreement": ("Held-out agreement", "Top-1 agreement on held-out teacher text."),
    "tokens_per_step": ("Held-out tokens a step", f"On the same text, {_STEP}."),
    "audition_tokens_per_step": (
        "Tokens a step on other prompts",
        f"On answers to prompts of another source, {_STEP}. These choose the weights to keep.",
    ),
}


class Chart(NamedTuple):
    title: str
    about: str
    plot: Plot


def charts(report: Report) -> Iterator[Chart]:
    """A run that lacks a figure has an empty line there, so that each keeps its colour."""
    runs = {draft.name: draft.training.result for draft in report.drafts if draft.training}
    if report.run and report.run.stages.train:
        runs = {"": report.run.stages.train}
    for figure, (title, about) in _CURVES.items():
        series = {name: _points(result, figure) for name, result in runs.items()}
        if any(series.values()):
            yield Chart(title, about, Plot.of(series, from_zero=False))


def settings_table(report: Report) -> list[list[str]]:
    """Has a column for each draft that is a run's, or nothing at all."""
    columns = {draft.name: _column(draft.training) for draft in report.drafts if draft.training}
    labels = dict.fromkeys(
        label for own in sorted(columns.values(), key=len)[::-1] for label in own
    )
    rows = [[label, *(own.get(label, "") for own in columns.values())] for label in labels]
    return [["training", *columns], *rows] if rows else []


def shown_settings(result: Trained) -> dict[str, str]:
    shown = {
        name: f"{value:g}" if isinstance(value, float) else str(value)
        for name, value in result.settings or ()
        if value is not None
    }
    return shown | ({"divergences": str(result.divergences)} if result.divergences else {})


def _column(training: Training) -> dict[str, str]:
    settings, result = training.settings, training.result
    column = {
        "method": settings.method,
        "parameters": show_count(settings.size),
        "seed": str(settings.seed),
        **shown_settings(result),
        "teacher tokens": show_count(training.teacher_tokens),
        "trained tokens": show_count(result.tokens),
        "time": show_duration(result.seconds),
        "held-out agreement": f"{result.agreement:.3f}",
    }
    kept = result.curve[-1 if result.kept is None else result.kept]
    per_step = {"held-out": kept.tokens_per_step, "audition": kept.audition_tokens_per_step}
    return column | {f"{text} tokens a step": f"{own:.2f}" for text, own in per_step.items() if own}


def _points(result: Trained, figure: str) -> Points:
    if figure == "loss":
        return [(tokens, loss) for tokens, loss in result.losses]
    points = ((point.tokens, getattr(point, figure)) for point in result.curve)
    return [point for point in points if point[1] is not None]
