"""Finds a target's sibling: a small published model with the same tokenizer."""

import re
import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

from distill.models.hub import SHORT_NAMES
from distill.models.weights import Weights

_ADDED_TOKENS = 0.005  # Fine-tunes and padding change a vocabulary's size by up to this share.


@cache
def _listed() -> dict[str, list[dict[str, Any]]]:
    return tomllib.loads((files(__package__) / "small.toml").read_text("utf-8"))


def sibling_of(target: Weights) -> str | None:
    """Names a likely one. Only its tokenizer can confirm it."""
    names = f"{target.name} {target.gguf.get('general.name', '') if target.gguf else ''}"

    def is_named(row: dict[str, Any]) -> bool:
        return "pattern" in row and bool(re.search(row["pattern"], names, re.IGNORECASE))

    def is_akin(row: dict[str, Any]) -> bool:
        in_family = target.family.name in row.get("families", ())
        return in_family and abs(target.shape.vocab / row["vocab"] - 1) < _ADDED_TOKENS

    rows = _listed()["siblings"]
    found = next((row["name"] for test in (is_named, is_akin) for row in filter(test, rows)), None)
    return None if found == SHORT_NAMES.get(target.name.lower(), target.name) else found
