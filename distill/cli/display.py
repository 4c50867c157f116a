"""Shows results in a terminal."""

import sys
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from distill.engine.compatibility import refusal
from distill.eval.report import (
    comparison,
    front_ends,
    plan_tables,
    pruning,
    tables,
    training,
    verdict,
)
from distill.formats.plan import Plan
from distill.formats.pruning import Analysis, Pruned
from distill.formats.report import Report
from distill.methods import METHODS
from distill.util.progress import printable
from distill.util.units import show_bytes, show_shares


def show_report(result: dict[str, Any]) -> None:
    if "drafts" not in result:
        last = METHODS[result["run"]["method"]].title_of(list(result["run"]["stages"])[-1])
        _say(f"Stopped after {last}. Repeat without --until to go on.")
        return
    report = Report.model_validate(result)
    if report.run and report.run.warning:
        _say(f"warning: {report.run.warning}")
    if gains := verdict.gains(report):
        _say(*gains, "", style="bold")
    if report.run:
        for label, value in tables.run_card(report):
            _say(f"{label:<9} {value}")
    _table(tables.drafts_table(report))
    if len(report.drafts[0].by_category) > 1:
        _say("Speed-up (agreement) by category:")
        _table(tables.categories_table(report))
    if settings := training.settings_table(report):
        _table(settings)
    _say(tables.conditions(report), *verdict.cautions(report), "")
    _say(f"Verdict: {verdict.verdict(report)}", style="bold")
    if ways := verdict.improvements(report):
        _say("", "To improve this run's draft:", *(f"  - {way}" for way in ways))
    for draft in verdict.worth_running(report):
        for where, command in verdict.offered(draft).items():
            _say("", f"To run {draft.name} {where}:", f"  {command}")
    for program, lines in front_ends.of_run(report).items():
        if program != "llama-server":  # Its command is above, if it should gain.
            _say("", f"In {program}:", *(f"  {line}" for line in lines))
    if report.run:
        _say("", f"The draft, its model card and report.html are in {report.run.folder}")


def show_plan(result: dict[str, Any], with_ways_out: bool = True) -> None:
    plan = Plan.model_validate(result)
    _table(plan_tables.candidates_table(plan))
    _say(plan_tables.conditions(plan), "")
    _say(f"Plan: {' '.join(plan.why)}", style="bold")
    _say("", f"teacher  {tables.shape_line(plan.teacher)}")
    _say(f"student  {tables.shape_line(plan.student)}")
    _table(plan_tables.stages_table(plan))
    _say(*plan_tables.stages_bases(plan), "", plan_tables.stages_conditions(plan))
    if plan.reasons:
        _say("", *(f"It does not fit: it {reason}." for reason in plan.reasons), style="bold")
        _say(*(f"  - {way}" for way in plan.ways_out if with_ways_out))


def show_refused_plan(plan: dict[str, Any]) -> None:
    """The error that follows has the ways out."""
    show_plan(plan, with_ways_out=False)


def show_pruning(result: dict[str, Any]) -> None:
    report = Pruned.model_validate(result)
    if report.layer_importance:
        _table(pruning.importance_table(report))
    _say(f"teacher  {tables.shape_line(report.teacher)}")
    _say(f"student  {tables.shape_line(report.student)}", "")
    _say(f"Perplexity, KL and top-1 agreement on {pruning.scored_text(report)}:")
    _table(pruning.scores_table(report))
    for title, rows in pruning.choices(report).items():
        _say(f"{title}:")
        _table(rows)
    if compared := report.comparison:
        _table(comparison.texts_table(compared))
        _table(comparison.overview(compared))
        _say(comparison.conditions(compared), *comparison.verdict(compared, report.name or ""))
    _say(*(f"warning: {warning}" for warning in report.warnings))
    _say(f"Wrote {report.out} and {report.page}", "Run it with:", f"  {report.command}")


def show_analysis(result: dict[str, Any]) -> None:
    report = Analysis.model_validate(result)
    for losses in pruning.series(report).values():
        _table(pruning.losses_table(losses))
    if report.expert_use:
        _table(pruning.experts_table(report.expert_use))
    _say("KL is the divergence from the whole model, on held-out text. The bars are logarithmic.")
    _say(f"Wrote {report.out}" if report.out else "For a plot, add --out layers.svg")


def show_export(report: dict[str, Any]) -> None:
    types = show_shares(report["types"])
    _say(f"Wrote {report['out']}: {show_bytes(report['bytes'])}, {types}")


def show_check(report: dict[str, Any]) -> None:
    if report["compatible"]:
        _say(f"{report['draft']} can draft for {report['target']}.")
    else:
        _say(str(refusal(report["target"], report["draft"], report["problems"], report["head"])))


def _console() -> Console:
    return Console(
        markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 160
    )


def _say(*lines: str, style: str | None = None) -> None:
    _console().print(printable("\n".join(lines)), style=style, soft_wrap=True)


def _table(rows: tables.Rows) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for number, title in enumerate(rows[0]):
        table.add_column(printable(title), justify="right" if number else "left", overflow="fold")
    for row in rows[1:]:
        table.add_row(*map(printable, row))
    _console().print(table)
