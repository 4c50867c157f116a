"""Reads the values in a row, however its program wrote them."""

import json
from contextlib import suppress
from typing import Any

from distill.data.reading.rows import is_too_deep


class Unreadable(Exception):
    """A row holds a prompt, but part of it would be lost. The message says which."""


def fields_of(row: Any) -> dict[str, Any]:
    """A null, or pandas' NaN, is a column that only other rows have."""
    if not isinstance(row, dict):
        return {"text": row}
    return {str(key).strip().lower(): v for key, v in row.items() if v is not None and v == v}


def text_of(value: Any) -> str:
    """Gives the words in a string, an object or a list of parts. A picture has none."""
    if isinstance(value, dict):
        found = fields_of(value)
        return text_of(found.get("content", found.get("value", found.get("text", ""))))
    if isinstance(value, list):
        return "\n".join(filter(None, map(text_of, value)))
    if not isinstance(value, str):
        raise TypeError
    return value


def decoded(value: Any) -> Any:
    """Data sets and logs often keep a list or an object as JSON in a string."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            if not is_too_deep(inner := json.loads(value)):
                return inner
    return value


def is_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(x, dict) for x in value)
