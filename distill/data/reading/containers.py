"""Finds the rows of a file, a folder or a hub data set."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from distill.data.reading.folders import files_in
from distill.data.reading.json_rows import json_rows
from distill.data.reading.rows import CHAT_KEYS, TEXT_KEYS, Row, Skipped
from distill.data.reading.table_rows import is_table, table_rows
from distill.data.reading.text import NotText, lines, opened
from distill.util.errors import DistillError, require_extra

_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv")
_STRUCTURED = (*_JSON, *_TABLES, ".parquet")
_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]*))?(?::([\w.-]+))?")
_OPENS_JSON = re.compile(r'\s*[\[{]\s*[{"]')
_KNOWN_KEY = re.compile(f'"({"|".join(CHAT_KEYS + TEXT_KEYS)})" *:', re.IGNORECASE)
_PASSAGE = 2000  # characters of a document


def rows_of(source: str | Path, skipped: Skipped, *, documents: bool = False) -> Iterator[Row]:
    """A plain file has a row on each line, unless it is among `documents`, as in a folder."""
    if (path := Path(source).expanduser()).is_dir():
        return _folder_rows(path, skipped)
    if path.exists():
        return _file_rows(path, skipped, documents)
    named = _HUB.fullmatch(str(source))
    if not named or _suffix(path) in (*_STRUCTURED, ".txt") or Path(path.parts[0]).exists():
        raise DistillError(
            f"there is no file at {source}. Give a file of prompts, a folder of documents, "
            "or a hub data set as owner/name."
        )
    repo, subset, split = named.groups()
    return _dataset_rows(repo, split, repo, subset or None)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _file_rows(path: Path, skipped: Skipped, documents: bool = False) -> Iterator[Row]:
    if not path.is_file():
        raise DistillError(f"{path} is not a plain file. Save it as one first.")
    with path.open("rb") as file:
        if file.read(4) == b"PAR1":
            yield from _dataset_rows(str(path), None, "parquet", data_files=_literal(path))
            return
    with opened(path) as text:
        if _suffix(path) in _TABLES:
            yield from table_rows(lines(text, path), path, skipped)
        elif _is_json(text, _suffix(path), documents):
            for row in json_rows(text, path, skipped):
                yield from _by_row(row)
        elif _is_table(text, path, documents):
            yield from table_rows(lines(text, path), path, skipped)
        elif documents:
            yield from _passages(text, path)
        else:
            for number, line in enumerate(lines(text, path), 1):
                if line.strip():
                    yield Row(f"{path}, line {number}", line.removesuffix("\n"))


def _is_json(text: TextIO, suffix: str, documents: bool) -> bool:
    start = text.read(4096)
    text.seek(0)
    looks_it = _OPENS_JSON.match(start) and (
        _KNOWN_KEY.search(start) or not (documents or suffix == ".txt")
    )
    return suffix in _JSON or bool(looks_it)


def _is_table(text: TextIO, path: Path, documents: bool) -> bool:
    """Excel saves a table as .txt too. A document's lines may be longer than a row's."""
    if documents and _suffix(path) != ".txt":
        return False
    found = is_table(iter(lambda: text.readline(1 << 16), ""), in_folder=documents)
    text.seek(0)
    return found


def _by_row(row: Row) -> Iterator[Row]:
    """By default pandas saves a table as one object of columns, each keyed by the row's number."""
    columns = row.value if isinstance(row.value, dict) else {}
    if columns and all(isinstance(c, dict) and "".join(c).isdigit() for c in columns.values()):
        for n in next(iter(columns.values())):
            yield Row(f"{row.place}, row {n}", {name: c.get(n) for name, c in columns.items()})
    else:
        yield row


def _literal(path: Path) -> str:
    """`datasets` takes a name as a pattern."""
    return re.sub(r"([\[*?])", r"[\1]", str(path.absolute()))


def _folder_rows(folder: Path, skipped: Skipped) -> Iterator[Row]:
    for path in files_in(folder):
        row = None
        try:
            for row in _file_rows(path, skipped, documents=True):
                yield row
        except NotText:
            skipped.add("files that are not text", str(path))
        except DistillError as error:
            if row:  # It is a file of prompts, with a fault to mend.
                raise
            skipped.add("files with no rows to read", str(error).removesuffix("."))


def _passages(text: TextIO, path: Path) -> Iterator[Row]:
    """A long document is parted between paragraphs, or failing that between lines."""
    passage = ""
    for line in chain(iter(lambda: text.readline(_PASSAGE), ""), [""]):
        passage += line
        if not line or len(passage) > _PASSAGE * (2 if line.strip() else 1):
            if passage.strip():
                yield Row(str(path), passage.strip("\n"))
            passage = ""


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others, such as every tool's parameters."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _dataset_rows(name: str, split: str | None, *what: Any, **options: Any) -> Iterator[Row]:
    require_extra("data", f"reading {name}")
    import datasets

    try:
        splits = datasets.load_dataset(*what, streaming=True, **options)
        split = split or ("train" if "train" in splits else next(iter(splits)))
        rows = splits[split]
        # Pictures and sound stay as bytes. CSV, text and JSON arrays declare no features.
        for number, row in enumerate(rows.decode(False) if rows.features else rows, 1):
            yield Row(f"{name}, row {number}", _without_nulls(row))
    except Exception as error:  # the library and pyarrow raise many kinds
        cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
        raise DistillError(
            f"{name} can't be read ({cause}). Check the file, or the name owner/name:subset:split "
            "and the connection."
        ) from None
