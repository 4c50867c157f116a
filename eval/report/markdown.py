"""Writes the parts of a model card. A card that has been edited is never replaced."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from distill.eval.report import tables
from distill.models.hub import hub_id
from distill.util.files import digest, write_text
from distill.util.progress import note, printable

SEAL = re.compile(r"^<!-- Written by draftsmith\..*-->\n\n", re.MULTILINE)


def write_sealed(path: Path, text: str, private: bool) -> None:
    card = sealed(text)
    if not _is_replaceable(path):
        edited, path = path, path.with_suffix(".new.md")
        if not _is_replaceable(path):
            note(f"{edited} and {path} may have your edits, so no model card is written.")
            return
        note(f"{edited} may have your edits, so it stays. The new model card is {path}")
    write_text(path, card, private=private)


def sealed(card: str) -> str:
    """The comment goes after the header, which the hub wants first."""
    header, _, body = card.partition("\n\n")
    seal = f"<!-- Written by draftsmith. It replaces only an unedited card: {digest(card)} -->"
    return f"{header}\n\n{seal}\n\n{body}"


def _is_replaceable(path: Path) -> bool:
    text = read_card(path)
    return not path.exists() or text == sealed(SEAL.sub("", text, 1))


def read_card(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.is_file() else ""


def header_of(fields: Mapping[str, object]) -> str:
    lines = (f"{name}: {json.dumps(value)}" for name, value in fields.items() if value)
    return "\n".join(["---", *lines, "---"])


def terms_of(licence: str | None) -> str:
    return f"is under the licence {escaped(licence)}" if licence else "states no licence"


def escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|#&~$])", r"\\\1", " ".join(printable(text).split()))


def table_of(rows: tables.Rows) -> str:
    lines = [f"| {' | '.join(map(escaped, row))} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def line_of(line: str) -> str:
    return (
        "    " + " ".join(printable(line).strip().splitlines())
        if line[:1] == " "
        else escaped(line)
    )


def file_name(word: str) -> str:
    """A hub id stays whole."""
    return word if hub_id(word) else Path(word).name or word
