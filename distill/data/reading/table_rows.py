"""Reads CSV and TSV, as spreadsheets and pandas save them."""

import ast
import csv
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from distill.data.reading.rows import CHAT_KEYS, LONGEST_ROW, TEXT_KEYS, Row, Skipped, too_long
from distill.util.errors import DistillError

_DELIMITERS = ("\x1f", ",", ";", "\t", "|")  # the first is in no text, for a lone column
_MOST_ABOVE = 20  # lines before the header
_LONGEST_LITERAL = 1 << 18  # Python's parser takes far more memory than JSON's


def table_rows(lines: Iterator[str], path: Path, skipped: Skipped) -> Iterator[Row]:
    top = list(islice(lines, _MOST_ABOVE + 1))
    last = ""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    start, delimiter, names = _header(top, path)

    def remembered() -> Iterator[str]:
        nonlocal last
        for line in chain(top[start + 1 :], lines):
            yield (last := line)
        last = ""

    spaced = f"{delimiter} " in top[start]  # as people type it
    reader = csv.reader(remembered(), delimiter=delimiter, skipinitialspace=spaced)
    while True:
        place = f"{path}, line {start + reader.line_num + 2}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            raise too_long(place) from None
        if not last and len(cells[-1].splitlines()) > _MOST_ABOVE:
            raise DistillError(f"{place} opens a quote that never closes. Mend or remove it.")
        if any(cell.strip() for cell in cells[len(names) :]):
            raise DistillError(
                f"{place} has {len(cells)} cells, and the columns are: {', '.join(names)}. "
                "Put quotes around any text that holds the separator."
            )
        if not last or (len(cells) < len(names) and not last.endswith("\n")):
            skipped.add("cut short", place)
        elif any(cell.strip() for cell in cells) and _names(cells) != names:
            yield Row(place, {n: _parsed(n, c) for n, c in zip(names, cells, strict=False) if n})


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _header(top: list[str], path: Path) -> tuple[int, str, list[str]]:
    """Finds the first of the widest lines that name a known column."""
    readings = [
        (number, delimiter, _names(cells))
        for number, line in enumerate(top)
        for delimiter in _DELIMITERS
        for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    ]
    known = [reading for reading in readings if {*reading[2]} & {*CHAT_KEYS, *TEXT_KEYS}]
    widest = max(known or readings, key=lambda r: len(r[2]), default=(0, "", []))
    number, _, names = widest
    meant = [name for name in names if name in (*CHAT_KEYS, *TEXT_KEYS)]
    if not meant or len(meant) > len(set(meant)):
        raise DistillError(
            f"{path}, line {number + 1} has the columns: {', '.join(names)[:300]}. "
            f"Name just one of them {', '.join(TEXT_KEYS)} or messages."
        )
    return widest


def _parsed(name: str, cell: str) -> Any:
    """A list in a cell is JSON, or Python's own notation."""
    if name in CHAT_KEYS and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(cell[:_LONGEST_LITERAL])
    return cell
