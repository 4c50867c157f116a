"""Writes the report as one HTML file that needs nothing else."""

from importlib.resources import files
from pathlib import Path

import jinja2

from distill.eval.report import front_ends, plan_tables, plots, tables, training, verdict
from distill.eval.report.plots import Axis, Plot
from distill.formats.report import Report
from distill.formats.run import Stages
from distill.util.errors import DistillError
from distill.util.files import write_text
from distill.util.units import show_count

_MARK = '<meta name="generator" content="draftsmith">'


def is_ours(path: Path) -> bool:
    return path.is_file() and _MARK.encode() in path.read_bytes()


def require_replaceable(path: Path) -> None:
    if path.exists() and not is_ours(path):
        raise DistillError(f"{path} exists and is not a report of ours. Choose another --report.")


def template_named(name: str) -> jinja2.Template:
    loader = jinja2.FunctionLoader(lambda own: (files(__package__) / own).read_text("utf-8"))
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters["tick"] = lambda value: show_count(value) if value >= 1000 else f"{value:g}"
    return environment.get_template(name)


def write_page(report: Report, path: Path, *, private: bool = False) -> None:
    drafts = report.drafts
    stages = report.run.stages if report.run else Stages()
    by_position = {d.name: list(enumerate(d.acceptance_by_position, 1)) for d in drafts}
    layers = list(enumerate(stages.prune.layer_importance)) if stages.prune else []
    by_text = []
    if report.run and report.run.rounds and stages.generate and stages.train:
        by_text = [(done.teacher_tokens, done.agreement) for done in report.run.rounds]
        by_text.append((stages.generate.tokens, stages.train.agreement))
    fastest = max(min(d.speedup_ci95[1], 1.5 * d.speedup) for d in drafts)
    page = template_named("page.html").render(
        report=report,
        verdict=verdict,
        tables=tables,
        front_ends=front_ends.of_run(report),
        plan_tables=plan_tables,
        frame=plots,
        speed=Axis.covering(0, max(fastest, 1.05), 12, plots.RIGHT),
        acceptance=Plot.of(by_position, 10) if any(by_position.values()) else None,
        curves=training.charts(report),
        settings=training.settings_table(report),
        by_text=Plot.of({"": by_text}) if by_text else None,
        plan=report.run and report.run.plan,
        layers=Plot.of({"": layers}, 10) if layers else None,
    )
    write_text(path, page, private=private)
