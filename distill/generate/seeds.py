"""Fills in the seeds of the teacher's own prompts. `seeds.toml` says how they are written."""

import re
import tomllib
from importlib.resources import files
from random import Random
from typing import Any

SEEDS: dict[str, Any] = tomllib.loads((files(__package__) / "seeds.toml").read_text("utf-8"))

_SLOT = re.compile(
    r"\{(?:(?P<low>\d+)-(?P<high>\d+)|(?P<name>\w+)(?P<tag>#\w+)?(?:\*(?P<lines>\d+))?)\}"
)

Lists = dict[str, list[str]]


def lists_with(vocabulary: list[str]) -> Lists:
    """Gives the seeds' lists, with those that come from the text of each token."""
    words = [text[1:] for text in vocabulary[:30_000] if re.fullmatch(" [a-z]{5,}", text)]
    proper = [text[1:] for text in vocabulary if re.fullmatch(" [A-Z][a-z]{4,}", text)]
    return {**SEEDS["lists"], "word": words or ["garden"], "proper": proper or ["Marlow"]}


class Filler:
    """Serves one conversation, or one line of a long list."""

    def __init__(self, lists: Lists, rng: Random, row: int = 0) -> None:
        self.rng = rng
        self._lists = lists
        self._tagged = {"{row}": str(row)}

    def pick(self, seeds: list[str]) -> str:
        """An entry that is empty leaves no space behind."""
        return re.sub(r" +(?=\n|$)", "", _SLOT.sub(self._entry, self.rng.choice(seeds)))

    def _entry(self, slot: re.Match[str]) -> str:
        if slot[0] in self._tagged:
            return self._tagged[slot[0]]
        if slot["low"]:
            return str(self.rng.randint(int(slot["low"]), int(slot["high"])))
        seeds = self._lists[slot["name"]]
        if most := int(slot["lines"] or 0):
            rows = range(1, self.rng.randint(most // 2, most) + 1)
            return "\n".join(Filler(self._lists, self.rng, row).pick(seeds) for row in rows)
        entry = self.pick(seeds)
        if slot["tag"]:
            self._tagged[slot[0]] = entry
        return entry
