"""Reads the TOML file of `--config`, which has any of a command's flags and a `[train]` table."""

import json
import tomllib
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from distill.formats.run import TrainSettings
from distill.util.errors import DistillError

_LARGEST = 1 << 20  # bytes
_KINDS = {str: "a string", int: "a whole number", float: "a number", bool: "true or false"}


def read_config(name: str | Path, types: Mapping[str, Any]) -> dict[str, Any]:
    """`types` has the type of each flag's value. A key may be spelt with dashes, as its flag is."""
    values: dict[str, Any] = {}
    for key, value in _parsed(path := Path(name).expanduser()).items():
        if (flag := key.replace("-", "_")) in values:
            raise DistillError(f"{path} gives {key} twice. Remove one.")
        if flag == "train":
            values[flag] = train_settings(value, f"[train] in {path}").to_json()
        elif flag in TrainSettings.model_fields:
            raise DistillError(f"{path} has {key} at the top. Move it below a line: [train]")
        else:
            _require_known(flag, [*types, "train"], str(path))
            values[flag] = _checked(value, types[flag], f"{key} in {path}")
    return values


def train_settings(table: object, where: str = "train") -> TrainSettings:
    if not isinstance(table, Mapping):
        raise DistillError(f"{where} should be a table, with keys such as learning_rate.")
    given = {str(key).replace("-", "_"): value for key, value in table.items()}
    for key in given:
        _require_known(key, TrainSettings.model_fields, where)
    try:
        return TrainSettings.model_validate(given, strict=True)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        wanted = TrainSettings.model_fields[key].description
        raise DistillError(f"{key} is {given[key]!r} in {where}. Give {wanted}.") from None


def _parsed(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST + 1)
        if len(data) > _LARGEST:
            raise ValueError("it is far too long")
        return tomllib.loads(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise DistillError(f"can't read {path}: {error.strerror}. Check --config.") from None
    except (ValueError, RecursionError) as error:
        raise DistillError(
            f'{path} is not valid TOML: {error}. Write lines like: budget = "30m"'
        ) from None


def _require_known(key: str, known: Collection[str], where: str) -> None:
    if key not in known:
        close = get_close_matches(key, known, 1)
        fix = f"Did you mean {close[0]}?" if close else f"It takes: {', '.join(known)}."
        raise DistillError(f"{where} has an unknown key, {key}. {fix}")


def _checked(value: object, kind: Any, where: str) -> object:
    """A flag that may be repeated takes one value alone too."""
    is_repeated = get_origin(kind) is Sequence
    try:
        wrapped = [value] if is_repeated and not isinstance(value, list) else value
        TypeAdapter(kind).validate_python(wrapped, strict=True)
    except ValidationError:
        kinds = [words for own, words in _KINDS.items() if own in (kind, *get_args(kind))]
        wanted = "a string or a list of them" if is_repeated else " or ".join(kinds)
        raise DistillError(f"{where} is {value!r}. Give {wanted}.") from None
    return wrapped
