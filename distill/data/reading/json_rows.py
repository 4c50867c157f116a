"""Reads JSON Lines, or a JSON array, a row at a time."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import json_stream

from distill.data.reading.rows import (
    DEEPEST_ROW,
    LONGEST_ROW,
    Row,
    Skipped,
    is_too_deep,
    too_deep,
    too_long,
)
from distill.data.reading.text import lines
from distill.util.errors import DistillError

_AROUND = " \t\n,\ufeff"  # Joined files leave their marks inside.


def json_rows(text: TextIO, path: Path, skipped: Skipped) -> Iterator[Row]:
    is_array = text.read(4096).lstrip().startswith("[")
    text.seek(0)
    first = "" if is_array else next(filter(str.strip, lines(text, path)), "").strip(_AROUND)
    text.seek(0)
    is_a_row = first.startswith('"') or (first[:1] + first[-1:] == "{}" and _is_one_value(first))
    return (_by_line if is_a_row else _streamed)(text, path, skipped)


def _is_one_value(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError) as error:
        return "Extra data" not in str(error)
    return True


def _by_line(text: TextIO, path: Path, skipped: Skipped) -> Iterator[Row]:
    for number, line in enumerate(lines(text, path), 1):
        place = f"{path}, line {number}"
        try:
            if row := line.strip(_AROUND):
                if is_too_deep(value := json.loads(row)):
                    raise too_deep(place)
                yield Row(place, value)
        except RecursionError:
            raise too_deep(place) from None
        except ValueError as error:
            if text.read(4096).strip() or line.endswith("}\n"):
                raise _invalid(place, getattr(error, "msg", error)) from None
            skipped.add("cut short", place)


def _streamed(text: TextIO, path: Path, skipped: Skipped) -> Iterator[Row]:
    line = 1
    unread = 0  # These characters belong to a row that is not yet whole.
    ended = False
    failure: Exception | None = None

    def pieces() -> Iterator[bytes]:
        nonlocal line, unread, ended, failure
        try:
            while unread <= LONGEST_ROW and (piece := text.readline(4096)):
                unread += len(piece)
                yield piece.removeprefix("\ufeff").encode()
                line += piece.endswith("\n")
            ended = True
        except Exception as error:  # The parser would pass it on as a fault in the JSON.
            failure = error

    try:
        for document in json_stream.load_many(pieces()):
            for row in document if _is_list(document) else [document]:
                place = f"{path}, line {line}"
                yield Row(place, _whole(row, place))
                unread = 0
    except ValueError as error:
        if str(error).endswith("operator ]") and not text.read(4096).strip():
            return  # People leave a comma after the last row.
        if not (ended or failure):
            raise _invalid(f"{path}, line {line}", str(error).partition(" at index")[0]) from None
        skipped.add("cut short", f"{path}, line {line}")
    if failure:
        raise failure
    if unread > LONGEST_ROW:
        raise too_long(f"{path}, line {line}")


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _whole(value: Any, place: str, depth: int = 0) -> Any:
    if depth > DEEPEST_ROW:
        raise too_deep(place)
    if isinstance(value, Mapping):
        return {key: _whole(item, place, depth + 1) for key, item in value.items()}
    return [_whole(item, place, depth + 1) for item in value] if _is_list(value) else value


def _invalid(place: str, cause: object) -> DistillError:
    return DistillError(f"{place} is not valid JSON ({cause}). Mend or remove it.")
