"""Opens a file as text, gzipped or not, in the encoding that chardetng finds."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any, TextIO

from chardetng_py.detector import EncodingDetector

from distill.data.reading.rows import LONGEST_ROW, too_long
from distill.util.errors import DistillError
from distill.util.progress import note

# The web's names for these code pages mean narrower ones in Python.
_CODECS = {"Shift_JIS": "cp932", "EUC-KR": "cp949", "Big5": "cp950", "GBK": "gb18030"}


class NotText(DistillError):
    pass


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    """Every line ends in a line feed."""
    try:
        with path.open("rb") as raw:
            data: Any = gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw  # noqa: SIM115
            encoding = _encoding(data, path)
            data.seek(0)
            yield io.TextIOWrapper(data, _CODECS.get(encoding, encoding))
    except UnicodeDecodeError:
        raise NotText(f"{path} is not all {encoding}, as it began. Save it as UTF-8.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DistillError(f"{path} is cut short or damaged ({error}). Copy it again.") from None


def _encoding(data: io.BufferedReader, path: Path) -> str:
    start = data.peek(4096)[:4096]
    if (marked := json.detect_encoding(start)) in ("utf-8-sig", "utf-16", "utf-32"):
        return marked
    if b"\0" in start:
        raise NotText(f"{path} is not text. Save it as UTF-8: JSON Lines, CSV, or a prompt a line.")
    blocks = dropwhile(bytes.isascii, iter(lambda: data.read(4096), b""))
    sample = b"".join(islice(blocks, 4))
    detector = EncodingDetector()
    detector.feed(sample, last=sample[:-3].isascii())  # A longer sample may end inside a character.
    encoding = detector.guess(tld=b"fr", allow_utf8=True)  # A tie goes to Windows-1252.
    if encoding != "UTF-8":
        note(f"{path} is read as {encoding}. If it is not, save it as UTF-8.")
    return str(encoding)


def lines(text: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise too_long(f"{path}, line {number}")
        yield line
