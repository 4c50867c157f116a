"""Finds the published donors that are small enough to pay."""

import tomllib
from importlib.resources import files

from distill.models.weights import Weights, open_model
from distill.util.errors import DistillError
from distill.util.progress import note
from distill.util.units import show_bytes

# A donor may have this share of the weights that the teacher uses for a token.
_MOST_SHARE = 1 / 8
_MOST_SHARE_IF_IT_KNOWS = 1 / 4
_MOST_SHARE_OF_SMALLEST = 1 / 2


def donors_for(teacher: Weights, *, own_text: bool = False) -> tuple[Weights, ...]:
    """Says what each would download. It fetches no weights."""
    found = []
    for name, licence in listed_for(teacher, own_text=own_text).items():
        try:
            found.append(donor := open_model(name))
        except DistillError as error:
            note(f"The donor {name} is left out: {error}")
            continue
        if size := donor.missing_bytes:
            note(f"Trying {name} ({licence}) as a donor means a download of {show_bytes(size)}.")
    return tuple(found)


def listed_for(teacher: Weights, *, own_text: bool = False) -> dict[str, str]:
    """Gives each donor's licence, by its name."""
    table = (files(__package__) / "donors.toml").read_text("utf-8")
    smallest, *others = tomllib.loads(table)["donors"]
    limits = [(smallest, _MOST_SHARE_OF_SMALLEST)]
    for row in others:
        limits.append(
            (row, _MOST_SHARE_IF_IT_KNOWS if own_text and "knows" in row else _MOST_SHARE)
        )
    size = teacher.shape.active_parameters
    return {row["name"]: row["licence"] for row, most in limits if row["parameters"] < most * size}
