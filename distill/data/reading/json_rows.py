"""Reads JSON Lines or a JSON array, a value at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from distill.data.reading.rows import LONGEST_ROW, Row, Skipped, is_too_deep, too_deep, too_long
from distill.util.errors import DistillError

_CHUNK = 1 << 16
_LONGEST_TOKEN = 8  # such as an escape: a fault nearer than that to the end may be a cut
_BETWEEN = re.compile(r"[\s,\]\ufeff]*")  # joined files leave marks inside
_DECODER = json.JSONDecoder()


def json_rows(text: TextIO, path: Path, skipped: Skipped) -> Iterator[Row]:
    buffer = ""
    at = 0
    line = 1
    ended = False
    inside = False
    while True:
        gap: Any = _BETWEEN.match(buffer, at)
        at = gap.end()
        line = line + gap[0].count("\n")
        inside = inside and "]" not in gap[0]
        place = f"{path}, line {line}"
        if not inside and buffer.startswith("[", at):
            at = at + 1
            inside = True
        elif found := _value(buffer, at, path, line):
            if found[1] - at > LONGEST_ROW:
                raise too_long(place)
            yield Row(place, found[0])
            line += buffer.count("\n", at, found[1])
            at = found[1]
        elif len(buffer) - at > LONGEST_ROW:
            raise too_long(place)
        elif not ended:
            more = text.read(max(_CHUNK, len(buffer) - at))
            buffer = buffer[at:] + more
            at = 0
            ended = not more
        else:
            if at < len(buffer) or inside:
                skipped.add("cut short", place)
            return


def _value(buffer: str, at: int, path: Path, line: int) -> tuple[Any, int] | None:
    """Gives a value and its end, or None if the buffer ends first."""
    try:
        value, end = _DECODER.raw_decode(buffer, at)
    except RecursionError:
        raise too_deep(f"{path}, line {line}") from None
    except ValueError as error:
        fault = getattr(error, "pos", at)
        cause = getattr(error, "msg", str(error))
        if cause.startswith("Unterminated") or len(buffer.rstrip()) - fault < _LONGEST_TOKEN:
            return None
        line += buffer.count("\n", at, fault)
        raise DistillError(
            f"{path}, line {line} is not valid JSON ({cause}). Mend or remove it."
        ) from None
    if is_too_deep(value):
        raise too_deep(f"{path}, line {line}")
    return value, end
