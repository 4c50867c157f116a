"""Writes a run's model card, in the hub's form."""

import shlex
from pathlib import Path

from distill.eval.report import front_ends, tables, verdict
from distill.eval.report.markdown import (
    SEAL,
    escaped,
    file_name,
    header_of,
    line_of,
    read_card,
    sealed,
    table_of,
    terms_of,
    write_sealed,
)
from distill.formats.report import Report
from distill.models.hub import hub_id
from distill.util.files import write_text
from distill.util.progress import printable

_TAGS = ["gguf", "speculative-decoding", "draft-model"]


def write_card(
    path: Path,
    report: Report,
    licence: str | None,
    source_licence: str | None,
    *,
    private: bool = False,
) -> None:
    """The second licence is that of the smaller model that the draft was made from, if any.

    A card that has been edited stays, and ours is written beside it.
    """
    write_sealed(path, _card(report, licence, source_licence), private)


def write_shared_card(
    path: Path, report: Report, file: str, licence: dict[str, str], *, with_figures: bool
) -> None:
    """This one goes with the draft as `file`. The `licence` has the header's fields."""
    assert report.run
    header: dict[str, object] = {"base_model": report.run.base_model, **licence, "tags": _TAGS}
    if len(several := licence.get("license", "").split(",")) > 1:
        header["license"] = several
    report = _without_folders(report)
    assert report.run
    name = escaped(report.run.name)
    blocks = [
        header_of(header),
        f"# A draft for {name}",
        f"{escaped(file)} proposes tokens for {name} to check, so that it answers sooner. "
        "It is not meant to write text on its own.",
        f"It {terms_of(licence.get('license'))}. That follows the models that it derives from.",
    ]
    if with_figures:
        blocks += ["## Measured", *map(escaped, verdict.gains(report)), *_measured(report)]
    own = report.drafts[0]
    words = [file if word == own.name else word for word in shlex.split(own.commands["draftsmith"])]
    uses = {"draftsmith": [f"  {shlex.join(words)}"], **front_ends.steps(own, file)}
    for program, lines in uses.items():
        blocks += [f"## In {program}", *map(line_of, lines)]
    write_sealed(path, "\n\n".join(blocks) + "\n", private=False)


def adopt_card(path: Path, report: Report, licence: str | None, source_licence: str | None) -> None:
    """Seals an older release's card, if it says just what its `report` does."""
    text = read_card(path)
    report = report.model_copy(deep=True)
    if report.run and report.run.stages.train:
        report.run.stages.train.kept = -1  # No older card warns of an untrained start.
    card = _card(report, licence, source_licence)
    if SEAL.search(text) and SEAL.sub("", text, 1) == card:
        write_text(path, sealed(card))


def _card(report: Report, licence: str | None, source_licence: str | None) -> str:
    assert report.run
    base_model = hub_id(report.run.name)
    report = _without_folders(report)
    assert report.run
    name = report.run.name
    own = report.drafts[0]
    header = {"base_model": base_model, "license": licence, "tags": _TAGS}
    terms = f"The target {terms_of(licence)}. This draft derives from it"
    if (source := report.run.plan.source) != name:
        terms += f", and from {escaped(source)}, which {terms_of(source_licence)}"
    runs = "and in stock" if "llama-server" in own.commands else "but not in stock"
    lines = (f"# {where}\n{command}" for where, command in verdict.offered(own).items())
    commands = printable("\n".join(lines)).split("\n")
    blocks = [
        header_of(header),
        f"# A draft for {escaped(name)}",
        *([f"**{report.run.warning}**"] if report.run.warning else []),
        f"`draft.gguf` proposes tokens for {escaped(name)} to check, in draftsmith's decoder "
        f"{runs} llama.cpp. It is not meant to write text on its own.",
        f"{terms}. Check the terms before you share it.",
        "## Measured",
        *map(escaped, verdict.gains(report)),
        *_measured(report),
        "## Method",
        table_of([["", ""], *tables.run_card(report)]),
        "## Use",
        "\n".join(f"    {line}" for line in commands),
    ]
    return "\n\n".join(blocks) + "\n"


def _measured(report: Report) -> list[str]:
    return [
        escaped(verdict.verdict(report)),
        table_of(tables.drafts_table(report)),
        escaped(" ".join([tables.conditions(report), *verdict.cautions(report)])),
    ]


def _without_folders(report: Report) -> Report:
    """A card is for sharing, so it calls each file by its name alone."""
    report = report.model_copy(deep=True)
    assert report.run
    report.run.name = file_name(report.run.name)
    report.run.plan.source = file_name(report.run.plan.source)
    short = [file_name(draft.name) for draft in report.drafts]
    names = {
        draft.name: f"{name} ({number + 1})" if name in short[:number] else name
        for number, (draft, name) in enumerate(zip(report.drafts, short, strict=True))
    }
    report.best = report.best and names[report.best]
    report.leads = {names[name]: lead for name, lead in report.leads.items()}
    for gain in filter(None, (report.gain, report.general_gain)):
        gain.start = names[gain.start]
    for draft in report.drafts:
        draft.name = names[draft.name]
        for program, command in draft.commands.items():
            draft.commands[program] = shlex.join(map(file_name, shlex.split(command)))
    return report
