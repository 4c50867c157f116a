"""Reads a corpus as passages of plain text, from a file, a folder or a data set on the hub."""

import re
from collections.abc import Iterator
from pathlib import Path

from distill.data.reading.containers import rows_of
from distill.data.reading.rows import Row, Skipped
from distill.util.errors import DistillError

_COLUMNS = ("text", "content", "document", "article", "code", "body")
_PASSAGE = re.compile(r".{1,4000}\Z|.{2000,4000}\n|.{2000,4000} |.{4000}", re.DOTALL)


def passages(source: str | Path) -> Iterator[str]:
    """A long document is parted at a line's end, or failing that at a space."""
    found = False
    for row in rows_of(source, skipped := Skipped(), documents=True):
        for passage in _PASSAGE.finditer(_text_of(row)):
            if passage[0].strip():
                found = True
                yield passage[0]
    if not found:
        raise DistillError(f"--text {source} has no text.{skipped} Give another corpus.")


def _text_of(row: Row) -> str:
    if not isinstance(row.value, dict):
        return row.value if isinstance(row.value, str) else ""
    fields = {str(name).strip().lower(): value for name, value in row.value.items()}
    for name in _COLUMNS:
        if isinstance(text := fields.get(name), str):
            return text
    if not fields or fields.keys() & _COLUMNS:  # an empty row
        return ""
    raise DistillError(
        f"{row.place} has no text for --text: its fields are {', '.join(fields)}. "
        f"Name one of them {' or '.join(_COLUMNS[:2])}. Prompts and chats are given as --data."
    )
