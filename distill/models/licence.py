"""A model's licence passes to whatever is made from it, as a folder or as a GGUF."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from gguf import GGUFValue, GGUFValueType

from distill.formats.gguf_file import GGUFFile, Metadata
from distill.util.files import read_json, write_text

CARD = "README.md"
_NAMES = ("LICENSE", "LICENCE", "NOTICE", "COPYING", "USE_POLICY")
LICENCE_FILES = tuple(f"{x}*" for name in _NAMES for x in (name, name.title(), name.lower()))

# A card's fields, and the GGUF's keys.
_FIELDS = {
    "license": "general.license",
    "license_name": "general.license.name",
    "license_link": "general.license.link",
}
_FILE_NAMES = "draftsmith.license.file_names"
_FILE_TEXTS = "draftsmith.license.file_texts"


@dataclass(frozen=True)
class Licence:
    fields: dict[str, list[str]]  # A model that derives from two has the values of both.
    files: dict[str, bytes]

    def stated(self) -> dict[str, str]:
        """Joins several values by commas, as llama.cpp's converter does."""
        return {field: ",".join(values) for field, values in self.fields.items()}

    def metadata(self) -> Metadata:
        keys = {_FIELDS[f]: GGUFValue(x, GGUFValueType.STRING) for f, x in self.stated().items()}
        texts = [text.decode(errors="surrogateescape") for text in self.files.values()]
        for key, items in {_FILE_NAMES: list(self.files), _FILE_TEXTS: texts}.items():
            keys[key] = GGUFValue(items, GGUFValueType.ARRAY, GGUFValueType.STRING)
        return keys

    def header(self) -> dict[str, Any]:
        """Gives a model card's fields. The hub takes a list only for `license`."""
        fields: dict[str, Any] = self.stated()
        if len(several := self.fields.get("license", [])) > 1:
            fields["license"] = several
        return fields

    def write_card(self, folder: Path) -> None:
        """Writes only the header of a model card."""
        if fields := self.header():
            write_text(folder / CARD, f"---\n{yaml.safe_dump(fields)}---\n")

    def write_files(self, folder: Path) -> None:
        for name, text in self.files.items():
            (folder / name).write_bytes(text)


def read_licence(*models: Path) -> Licence:
    """Gathers the licences of these GGUFs and folders."""
    fields: dict[str, list[str]] = {}
    files: dict[str, bytes] = {}
    for model in models:
        stated, texts = _of_gguf(GGUFFile(model)) if model.is_file() else _of_folder(model)
        for field in _FIELDS:
            if values := _values(field, stated.get(field)):
                fields[field] = list(dict.fromkeys([*fields.get(field, ()), *values]))
        for name, text in texts.items():
            names = (f"{name}.{number}" if number > 1 else name for number in count(1))
            files[next(free for free in names if files.get(free, text) == text)] = text
    return Licence(fields, files)


def _values(field: str, value: object) -> list[str]:
    if isinstance(value, str) and field == "license":
        value = value.split(",")
    items = value if isinstance(value, list) else [value]
    return [item.strip() for item in items if isinstance(item, str) and item.strip()]


def _of_gguf(file: GGUFFile) -> tuple[Mapping[str, Any], dict[str, bytes]]:
    texts = zip(_values("", file.get(_FILE_NAMES)), file.get(_FILE_TEXTS, ()), strict=False)
    return {field: file.get(key) for field, key in _FIELDS.items()}, {
        name: text.encode(errors="surrogateescape") for name, text in texts if _is_licence(name)
    }


def _of_folder(folder: Path) -> tuple[Mapping[str, Any], dict[str, bytes]]:
    """A student has no card, and states its licence in its config."""
    stated = card_header(folder / CARD)
    if not stated.get("license") and (folder / "config.json").is_file():
        stated = read_json(folder / "config.json")
    found = (file for file in sorted(folder.iterdir()) if _is_licence(file.name) and file.is_file())
    return stated, {file.name: file.read_bytes() for file in found}


def _is_licence(name: str) -> bool:
    """A name from a GGUF must not lead out of the folder that it is written to."""
    return bool(re.fullmatch(r"[\w .-]{1,200}", name)) and any(map(Path(name).match, LICENCE_FILES))


def card_header(card: Path) -> dict[str, Any]:
    text = card.read_text("utf-8-sig", "replace") if card.is_file() else ""
    header = re.match(r"\s*---\s*\n(.*?)\n---", text, re.DOTALL)
    fields: dict[str, Any] = {}
    # Each entry is parsed alone, so that a fault elsewhere in the header loses no licence.
    for entry in re.findall(
        r"^(?:license\w*|base_model):.*(?:\n[ -].*)*", header[1] if header else "", re.M
    ):
        with suppress(yaml.YAMLError, ValueError, TypeError):
            fields |= yaml.safe_load(entry)
    return fields
