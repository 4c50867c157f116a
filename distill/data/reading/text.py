"""Opens a file as text, gzipped or not, and refuses one whose encoding is in doubt."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, filterfalse, islice
from pathlib import Path
from typing import Any, TextIO

from chardetng_py.detector import EncodingDetector

from distill.data.reading.code_pages import require_no_doubt
from distill.data.reading.rows import LONGEST_ROW, too_long
from distill.util.errors import DistillError
from distill.util.progress import note

# The web's names for these code pages mean narrower ones in Python.
_CODECS = {"Shift_JIS": "cp932", "EUC-KR": "cp949", "Big5": "cp950", "GBK": "gb18030"}
_CODECS["windows-874"] = "cp874"  # Python has no such name.
_IN_A_WORD = re.compile(rb"[\x8a-\x8f\x9a-\x9f\xc0-\xff]|[\xa1-\xbf][A-Za-z]")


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
    pieces = filterfalse(bytes.isascii, iter(lambda: data.readline(4096), b""))
    sample = list(islice(pieces, 64))
    detector = EncodingDetector()
    # A full piece may end inside a character.
    detector.feed(b"".join(sample), last=not sample or len(sample[-1]) < 4096)
    # Signs alone, as in "£5", give no evidence of a language, and are Western.
    country = None if any(map(_IN_A_WORD.search, sample)) else b"fr"
    encoding = str(detector.guess(tld=country, allow_utf8=True))
    if encoding != "UTF-8":
        require_no_doubt(chain(sample, pieces), _CODECS.get(encoding, encoding), path)
        note(f"{path} is read as {encoding}.")
    return encoding


def lines(text: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise too_long(f"{path}, line {number}")
        yield line
