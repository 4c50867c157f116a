"""Writes a run's model card, in the hub's form."""

import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from distill.eval.report import front_ends, tables, verdict
from distill.formats.report import Report
from distill.models.hub import hub_id
from distill.util.files import digest, write_text
from distill.util.progress import note, printable

_TAGS = ["gguf", "speculative-decoding", "draft-model"]
_SEAL = re.compile(r"^<!-- Written by draftsmith\..*-->\n\n", re.MULTILINE)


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
    _write(path, _card(report, licence, source_licence), private)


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
    name = _text(report.run.name)
    blocks = [
        _header(header),
        f"# A draft for {name}",
        f"{_text(file)} proposes tokens for {name} to check, so that it answers sooner. "
        "It is not meant to write text on its own.",
        f"It {_terms(licence.get('license'))}. That follows the models that it derives from.",
    ]
    if with_figures:
        blocks += ["## Measured", *map(_text, verdict.gains(report)), *_measured(report)]
    own = report.drafts[0]
    words = [file if word == own.name else word for word in shlex.split(own.commands["draftsmith"])]
    uses = {"draftsmith": [f"  {shlex.join(words)}"], **front_ends.steps(own, file)}
    for program, lines in uses.items():
        blocks += [f"## In {program}", *map(_line, lines)]
    _write(path, "\n\n".join(blocks) + "\n", private=False)


def _line(line: str) -> str:
    return (
        "    " + " ".join(printable(line).strip().splitlines()) if line[:1] == " " else _text(line)
    )


def _write(path: Path, text: str, private: bool) -> None:
    card = _sealed(text)
    if not _is_replaceable(path):
        edited, path = path, path.with_suffix(".new.md")
        if not _is_replaceable(path):
            note(f"{edited} and {path} may have your edits, so no model card is written.")
            return
        note(f"{edited} may have your edits, so it stays. This run's model card is {path}")
    write_text(path, card, private=private)


def adopt_card(path: Path, report: Report, licence: str | None, source_licence: str | None) -> None:
    """Seals an older release's card, if it says just what its `report` does."""
    text = _read(path)
    report = report.model_copy(deep=True)
    if report.run and report.run.stages.train:
        report.run.stages.train.kept = -1  # No older card warns of an untrained start.
    card = _card(report, licence, source_licence)
    if _SEAL.search(text) and _SEAL.sub("", text, 1) == card:
        write_text(path, _sealed(card))


def _sealed(card: str) -> str:
    """The comment goes after the header, which the hub wants first."""
    header, _, body = card.partition("\n\n")
    seal = f"<!-- Written by draftsmith. It replaces only an unedited card: {digest(card)} -->"
    return f"{header}\n\n{seal}\n\n{body}"


def _is_replaceable(path: Path) -> bool:
    text = _read(path)
    return not path.exists() or text == _sealed(_SEAL.sub("", text, 1))


def _read(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.is_file() else ""


def _card(report: Report, licence: str | None, source_licence: str | None) -> str:
    assert report.run
    base_model = hub_id(report.run.name)
    report = _without_folders(report)
    assert report.run
    name = report.run.name
    own = report.drafts[0]
    header = {"base_model": base_model, "license": licence, "tags": _TAGS}
    terms = f"The target {_terms(licence)}. This draft derives from it"
    if (source := report.run.plan.source) != name:
        terms += f", and from {_text(source)}, which {_terms(source_licence)}"
    runs = "and in stock" if "llama-server" in own.commands else "but not in stock"
    lines = (f"# {where}\n{command}" for where, command in verdict.offered(own).items())
    commands = printable("\n".join(lines)).split("\n")
    blocks = [
        _header(header),
        f"# A draft for {_text(name)}",
        *([f"**{report.run.warning}**"] if report.run.warning else []),
        f"`draft.gguf` proposes tokens for {_text(name)} to check, in draftsmith's decoder "
        f"{runs} llama.cpp. It is not meant to write text on its own.",
        f"{terms}. Check the terms before you share it.",
        "## Measured",
        *map(_text, verdict.gains(report)),
        *_measured(report),
        "## Method",
        _table([["", ""], *tables.run_card(report)]),
        "## Use",
        "\n".join(f"    {line}" for line in commands),
    ]
    return "\n\n".join(blocks) + "\n"


def _header(fields: Mapping[str, object]) -> str:
    lines = (f"{name}: {json.dumps(value)}" for name, value in fields.items() if value)
    return "\n".join(["---", *lines, "---"])


def _measured(report: Report) -> list[str]:
    return [
        _text(verdict.verdict(report)),
        _table(tables.drafts_table(report)),
        _text(" ".join([tables.conditions(report), *verdict.cautions(report)])),
    ]


def _without_folders(report: Report) -> Report:
    """A card is for sharing, so it calls each file by its name alone."""
    report = report.model_copy(deep=True)
    assert report.run
    report.run.name = _file_name(report.run.name)
    report.run.plan.source = _file_name(report.run.plan.source)
    short = [_file_name(draft.name) for draft in report.drafts]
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
            draft.commands[program] = shlex.join(map(_file_name, shlex.split(command)))
    return report


def _file_name(word: str) -> str:
    """A hub id stays whole."""
    return word if hub_id(word) else Path(word).name or word


def _terms(licence: str | None) -> str:
    return f"is under the licence {_text(licence)}" if licence else "states no licence"


def _text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|#&~$])", r"\\\1", " ".join(printable(text).split()))


def _table(rows: tables.Rows) -> str:
    lines = [f"| {' | '.join(map(_text, row))} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])
