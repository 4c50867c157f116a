"""Reads bytes as text, however they were saved."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from distill.data.reading.rows import LONGEST_ROW, too_long
from distill.util.errors import DistillError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_WINDOWS = "draftsmith-windows-1252"


class NotText(DistillError):
    pass


def _as_windows(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_WINDOWS, _as_windows)


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    """Bytes that are not UTF-8 are read as Windows-1252. Every line ends in a line feed."""
    try:
        with path.open("rb") as raw:
            data: Any = gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw  # noqa: SIM115
            start = data.peek(4096)[:4096]
            encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
            if not encoding and b"\0" in start:
                raise NotText(
                    f"{path} is not text. Save it as UTF-8: JSON Lines, CSV, or a prompt a line."
                )
            yield io.TextIOWrapper(
                data, encoding or "utf-8-sig", "replace" if encoding else _WINDOWS
            )
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DistillError(f"{path} is cut short or damaged ({error}). Copy it again.") from None


def lines(text: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise too_long(f"{path}, line {number}")
        yield line
