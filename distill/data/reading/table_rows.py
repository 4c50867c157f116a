"""Reads CSV and TSV, as spreadsheets and pandas save them and as people type them."""

import ast
import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from distill.data.reading.rows import (
    CHAT_KEYS,
    HISTORY_KEYS,
    LONGEST_ROW,
    TEXT_KEYS,
    TOOL_KEYS,
    Row,
    Skipped,
    too_long,
)
from distill.util.errors import DistillError

_DELIMITERS = ("\x1f", ",", ";", "\t", "|")  # The first is in no text, for a lone column.
_KNOWN = {*CHAT_KEYS, *TEXT_KEYS}
_NESTED = {*CHAT_KEYS, *HISTORY_KEYS, *TOOL_KEYS}
_COLUMN = re.compile(r"(\w[\w .:#()-]{0,30}|#)?")
_MOST_ABOVE = 20  # lines before the header
_LONGEST_LITERAL = 1 << 18  # Python's parser takes far more memory than JSON's.
_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")


def is_table(lines: Iterator[str], *, in_folder: bool) -> bool:
    """Says whether a text file is a table, and not a prompt on each line or a document."""
    top = [line for line in _top(lines) if line.strip()]
    if top and not in_folder and _names(top[0], ",") in ([name] for name in _KNOWN):
        return True
    for number, line in enumerate(top[: 1 if in_folder else _MOST_ABOVE]):
        for delimiter in filter(line.__contains__, _DELIMITERS):
            names = _names(line, delimiter)
            if len(names) < 2 or not all(map(_COLUMN.fullmatch, names)):
                continue
            # The last row may be cut in the middle of a cell.
            widths = [len(row) for row in csv.reader(top[number + 1 :], delimiter=delimiter)]
            is_even = {*(widths[:-1] or widths)} == {len(names)}
            is_first = not number and f"{delimiter} " not in line  # Prose has a space there.
            if _KNOWN & {*names} and (is_first or is_even):
                return True
            # Its columns leave the prompt in doubt, which reading it will say.
            if is_first and is_even and delimiter == "\t" and all(n[:1].isalpha() for n in names):
                return True
    return False


def table_rows(lines: Iterator[str], path: Path, skipped: Skipped) -> Iterator[Row]:
    if not (top := _top(lines)):
        return
    start, delimiter, names = _header(top, path)
    for number, line in enumerate(top[:start], 1):
        if any(_names(line, delimiter)):
            skipped.add("above the header", f"{path}, line {number}")
    last = ""
    source = (last := line for line in chain(top[start + 1 :], lines))
    spaced = f"{delimiter} " in top[start]  # People type it so.
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        before = reader.line_num
        place = f"{path}, line {start + before + 2}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "limit" in str(error):
                raise too_long(place) from None
            # A quote that closes inside its cell, or never, is part of the text.
            cells = last.removesuffix("\n").split(delimiter)
            if reader.line_num == before + 1 and "end of data" in str(error) and last[-1] != "\n":
                skipped.add("cut short", place)
                return
            if reader.line_num > before + 1 or len(cells) != len(names):
                raise DistillError(
                    f"{place} opens a quote that does not close at the end of its cell. "
                    "Put quotes around the cell, and double those inside it."
                ) from None
        if any(cell.strip() for cell in cells[len(names) :]):
            raise DistillError(
                f"{place} has {len(cells)} cells, and the columns are: {', '.join(names)}. "
                "Put quotes around any text that holds the separator."
            )
        if len(cells) < len(names) and not last.endswith("\n"):
            skipped.add("cut short", place)
        elif [cell.strip().lower() for cell in cells] == names:
            skipped.add("that repeat the header", place)
        elif any(cell.strip() for cell in cells):
            yield Row(place, {n: _parsed(n, c) for n, c in zip(names, cells, strict=False) if n})


def _top(lines: Iterator[str]) -> list[str]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    return list(islice(lines, _MOST_ABOVE + 2))


def _names(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip().lower() for cell in cells]


def _header(top: list[str], path: Path) -> tuple[int, str, list[str]]:
    """Finds the first line that names a known column, unless that is a title or a row."""
    readings = []
    for number, line in enumerate(top):
        splits = [(number, delimiter, _names(line, delimiter)) for delimiter in _DELIMITERS]
        if line.strip("".join(_DELIMITERS) + " \n"):
            readings.append(max(splits, key=lambda s: (bool(_KNOWN & {*s[2]}), len(s[2]))))
    first = readings[0] if readings else (0, "", [])
    at = next((n for n, reading in enumerate(readings) if _KNOWN & {*reading[2]}), 0)
    number, delimiter, names = readings[at] if readings else first
    for below, other, wider in readings[at + 1 : at + 2]:
        # Prose has a space after its commas, so this is the header under a title such as "Text".
        plain = f"{other} " not in top[below] and not top[below].count('"') % 2
        if plain and _KNOWN & {*wider} and sum(map(bool, wider)) > sum(map(bool, names)):
            number, delimiter, names = below, other, wider
    in_a_cell = "".join(top[:number]).count('"') % 2
    if in_a_cell or (first[1] != delimiter and len(_names(top[number], first[1])) > 1):
        number, delimiter, names = first
    meant = [name for name in names if name in _KNOWN]
    if not meant or len(meant) > len(set(meant)):
        raise DistillError(
            f"{path}, line {number + 1} has the columns: {', '.join(names)[:300]}. "
            f"Name just one of them {', '.join(TEXT_KEYS)} or messages."
        )
    return number, delimiter, names


def _parsed(name: str, cell: str) -> Any:
    """A list in a cell is JSON, or Python's own notation."""
    if _TURNS.match(cell) or (name in _NESTED and cell.lstrip().startswith(("[", "{"))):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(cell[:_LONGEST_LITERAL])))  # no tuples
    return cell
