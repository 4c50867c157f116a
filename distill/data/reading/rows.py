"""Every container gives rows of this form, within these limits."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distill.util.errors import DistillError

LONGEST_ROW = 1 << 23  # characters
DEEPEST_ROW = 64

CHAT_KEYS = ("messages", "conversations", "conversation", "turns", "body")
TEXT_KEYS = ("prompt", "question", "instruction", "text")
TOOL_KEYS = ("tools", "functions")
HISTORY_KEYS = ("history", "chat_history")
ENVELOPES = ("body", "chat", "params", "request", "row")  # These hold the row itself.

_HOLDERS = dict, list


class Row(NamedTuple):
    place: str
    value: Any


@dataclass
class Skipped:
    counts: Counter[str] = field(default_factory=Counter)  # by reason
    first: dict[str, str] = field(default_factory=dict)  # the place

    def add(self, reason: str, place: str) -> None:
        self.counts[reason] += 1
        self.first.setdefault(reason, place)

    def __str__(self) -> str:
        return "".join(
            f" Skipped {count} {reason}, first at {self.first[reason]}."
            for reason, count in self.counts.items()
        )


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST_ROW + 1):
        holders = [x for x in level if isinstance(x, _HOLDERS)]
        level = [item for x in holders for item in (x.values() if isinstance(x, dict) else x)]
        if not level:
            return False
    return True


def too_long(place: str) -> DistillError:
    return DistillError(
        f"{place} has over {LONGEST_ROW:,} characters, the limit for a row. Split or remove it."
    )


def too_deep(place: str) -> DistillError:
    return DistillError(
        f"{place} is nested over {DEEPEST_ROW} deep, the limit for a row. Flatten or remove it."
    )
