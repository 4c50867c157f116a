"""Remembers choices that go by timings, so that a run sized by tokens repeats on this machine."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from distill.util import machine
from distill.util.errors import DistillError
from distill.util.files import cache_home, digest, read_json, write_json

FORMAT = 1


def remembered(question: Any, options: Sequence[str], choose: Callable[[], int]) -> int:
    """Says which of the `options` was chosen the first time that this `question` came up."""
    path = cache_home() / "choices" / f"{digest(machine.describe(), question, options)}.json"
    with suppress(OSError, DistillError, KeyError, ValueError):
        if (stored := read_json(path))["format"] == FORMAT:
            return options.index(stored["choice"])
    chosen = choose()
    kept = {"format": FORMAT, "question": question, "choice": options[chosen]}
    write_json(path, kept, private=True)  # The choice may have been made on the user's prompts.
    return chosen
