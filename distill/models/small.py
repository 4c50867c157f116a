"""Finds the small published models that could draft for a target: a sibling, or donors."""

import re
import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

from distill.models.hub import SHORT_NAMES
from distill.models.weights import Weights

_ADDED_TOKENS = 0.005  # Fine-tunes and padding change a vocabulary's size by up to this share.
# A donor may have this share of the weights that the target uses for a token.
_MOST_SHARE = 1 / 8
_MOST_SHARE_OF_SMALLEST = 1 / 2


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


def donors_for(target: Weights) -> dict[str, str]:
    """Gives the licence of each donor that is small enough to pay."""
    smallest, *others = _listed()["donors"]
    limits = [(smallest, _MOST_SHARE_OF_SMALLEST), *((row, _MOST_SHARE) for row in others)]
    size = target.shape.active_parameters
    return {row["name"]: row["licence"] for row, most in limits if row["parameters"] < most * size}
