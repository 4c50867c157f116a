"""Reads JSON Lines, or a JSON array, a row at a time."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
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
from distill.data.reading.wrapped import is_list, shared_fields, wrapped_rows
from distill.util.errors import DistillError

_AROUND = " \t\n,\ufeff"  # Joined files leave their marks inside.


def json_rows(text: TextIO, path: Path, skipped: Skipped) -> Iterator[Row]:
    shared = _wrapper_fields(text, path)
    is_streamed = shared is not None or text.read(4096).lstrip().startswith("[")
    text.seek(0)
    first = "" if is_streamed else next(filter(str.strip, lines(text, path)), "").strip(_AROUND)
    text.seek(0)
    is_a_row = first.startswith('"') or (first[:1] + first[-1:] == "{}" and _is_one_value(first))
    rows = _by_line(text, path, skipped) if is_a_row else _streamed(text, path, skipped, shared)
    for place, value in rows:
        for row in _unwrapped(value):
            yield Row(place, row)


def _wrapper_fields(text: TextIO, path: Path) -> dict[str, Any] | None:
    """Looks ahead, as far as a row can reach, for whether the file's first value is a wrapper."""
    shared = None
    with suppress(ValueError, StopIteration):
        stream = _Stream(text, path)
        shared = shared_fields(next(stream.documents()), stream.whole)
    text.seek(0)
    return shared


def _unwrapped(value: Any) -> Iterator[Any]:
    """Each line may be a page of rows."""
    if (shared := shared_fields(value, _as_it_is)) is None:
        return iter([value])
    return wrapped_rows(value, shared, _as_it_is)


def _as_it_is(value: Any) -> Any:
    return value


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


def _streamed(
    text: TextIO, path: Path, skipped: Skipped, shared: dict[str, Any] | None
) -> Iterator[Row]:
    """With `shared` fields, the first value is a wrapper."""
    stream = _Stream(text, path)
    try:
        for number, document in enumerate(stream.documents()):
            if shared is not None and not number:
                rows = wrapped_rows(document, shared, stream.whole)
            else:
                rows = map(stream.whole, document if is_list(document) else [document])
            for row in rows:
                yield Row(stream.place_of_row, row)
                stream.unread = 0
    except ValueError as error:
        if str(error).endswith("comma, got ]") and not text.read(4096).strip(" \t\n}"):
            return  # People leave a comma after the last row.
        if not (stream.ended or stream.failure):
            raise _invalid(stream.place, str(error).partition(" at index")[0]) from None
        skipped.add("cut short", stream.place)
    if stream.failure:
        raise stream.failure
    if stream.unread > LONGEST_ROW:
        raise too_long(stream.place)


class _Stream:
    """Feeds the parser, and stops when a row has grown past the limit."""

    def __init__(self, text: TextIO, path: Path) -> None:
        self._text = text
        self._path = path
        self._line = 1
        self.place_of_row = self.place
        self.unread = 0  # These characters belong to a row that is not yet whole.
        self.ended = False
        self.failure: Exception | None = None

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def documents(self) -> Iterator[Any]:
        return iter(json_stream.load_many(self._pieces()))

    def whole(self, value: Any) -> Any:
        self.place_of_row = self.place
        return _whole(value, self.place)

    def _pieces(self) -> Iterator[bytes]:
        try:
            while self.unread <= LONGEST_ROW and (piece := self._text.readline(4096)):
                self.unread += len(piece)
                yield piece.removeprefix("\ufeff").encode()
                self._line += piece.endswith("\n")
            self.ended = True
        except Exception as error:  # The parser would pass it on as a fault in the JSON.
            self.failure = error


def _whole(value: Any, place: str, depth: int = 0) -> Any:
    if depth > DEEPEST_ROW:
        raise too_deep(place)
    if isinstance(value, Mapping):
        return {key: _whole(item, place, depth + 1) for key, item in value.items()}
    return [_whole(item, place, depth + 1) for item in value] if is_list(value) else value


def _invalid(place: str, cause: object) -> DistillError:
    return DistillError(f"{place} is not valid JSON ({cause}). Mend or remove it.")
