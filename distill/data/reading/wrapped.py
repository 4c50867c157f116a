"""Finds the rows in an object that only wraps them, such as `{"data": [...]}`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from distill.data.reading.rows import CHAT_KEYS, ENVELOPES, TEXT_KEYS, TOOL_KEYS

Whole = Callable[[Any], Any]  # reads all of a value that may be streamed

_WRAPPERS = (
    *("data", "rows", "items", "records", "entries", "results", "examples", "samples"),
    *("instances", "prompts", "questions", "requests", "chats", "conversations"),
    *("dataset", "train", "validation", "test"),
)
_SHARED = ("system", "system_prompt", *TOOL_KEYS)
_OF_A_CHAT = {*CHAT_KEYS, *ENVELOPES, "mapping", "chat_messages"}
_OF_A_ROW = {*_OF_A_CHAT, *TEXT_KEYS, "input", "query"}


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def shared_fields(document: Any, whole: Whole) -> dict[str, Any] | None:
    """Gives what a wrapper says of all its rows, or None if it is no wrapper.

    A stream that ends early is judged by what it has.
    """
    shared: dict[str, Any] = {}
    wraps = has_id = has_strings = False
    with suppress(ValueError):
        for key, value in document.items() if isinstance(document, Mapping) else ():
            if (name := key.lower()) in _WRAPPERS and is_list(value):
                for row in map(whole, value):
                    if name == "conversations" and _is_turn(row):
                        return None
                    wraps = True
                    has_strings |= isinstance(row, str)
            elif name in _OF_A_ROW:
                return None
            elif name in _SHARED:
                shared[name] = whole(value)
            else:
                has_id |= name == "id"
                whole(value)
    # A row of UltraChat has an id, and both sides of one conversation as its `data`.
    return shared if wraps and not (has_id and has_strings) else None


def wrapped_rows(
    document: Mapping[str, Any], shared: dict[str, Any], whole: Whole
) -> Iterator[Any]:
    for key, value in document.items():
        if key.lower() in _WRAPPERS and is_list(value):
            for row in map(whole, value):
                yield shared | (row if isinstance(row, dict) else {"text": row}) if shared else row
        else:
            whole(value)


def _is_turn(value: Any) -> bool:
    return not isinstance(value, dict) or _OF_A_CHAT.isdisjoint(map(str.lower, value))
