"""Writes a cut's report as one HTML file, and its model card."""

import shlex
from pathlib import Path
from typing import Any

from distill.eval.report import comparison, pruning, tables
from distill.eval.report.markdown import (
    escaped,
    file_name,
    header_of,
    line_of,
    table_of,
    terms_of,
    write_sealed,
)
from distill.eval.report.page import template_named
from distill.formats.pruning import Pruned
from distill.util.files import write_text

_REPAIRS = {
    "none": "The weights that stay are unchanged.",
    "bridged": "The FFN before each gap was refitted.",
    "refitted": "The weights that stay were refitted.",
}


def write_page(report: Pruned, teacher: str, path: Path, *, private: bool) -> None:
    views = {"tables": tables, "pruning": pruning, "comparison": comparison}
    page = template_named("pruned.html").render(report=report, name=teacher, **views)
    write_text(path, page, private=private)


def write_card(
    report: Pruned, teacher: str, header: dict[str, Any], path: Path, *, private: bool
) -> None:
    name, own = escaped(file_name(teacher)), Path(report.out).name
    is_gguf = own.lower().endswith(".gguf")
    licence = header.get("license")
    stated = ", ".join(licence) if isinstance(licence, list) else licence
    made = "It was then distilled." if report.trained_tokens else _REPAIRS[report.repair]
    blocks = [
        header_of(header | {"tags": ["pruned", *["gguf"] * is_gguf]}),
        f"# {escaped(own)}",
        f"This is {name}, pruned with draftsmith. {made} Like that model, it {terms_of(stated)}.",
        table_of(
            [
                ["model", "shape"],
                ["the teacher", tables.shape_line(report.teacher)],
                ["the cut", tables.shape_line(report.student)],
            ]
        ),
    ]
    if compared := report.comparison:
        blocks += [
            "## What it can still do",
            table_of(comparison.overview(compared)),
            table_of(comparison.texts_table(compared, public=True)),
            escaped(comparison.conditions(compared)),
        ]
    commands = [["distill", "chat", "--target", own], *[["llama-server", "-m", own]] * is_gguf]
    blocks += ["## Run it", *(line_of(f"  {shlex.join(words)}") for words in commands)]
    write_sealed(path, "\n\n".join(blocks) + "\n", private)
