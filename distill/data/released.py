"""Reads a row as release 8cfed00 did, so that a run which it started goes on with the same text."""

from typing import Any

from distill.data.reading.rows import TEXT_KEYS
from distill.data.reading.shapes import fields_of

_ROLES = {"human": "user", "gpt": "assistant"}


def released_conversation(fields: dict[str, Any]) -> list[dict[str, str]]:
    try:
        messages = _messages(fields)
    except (KeyError, IndexError, TypeError, AttributeError, StopIteration):
        return []
    while messages and messages[-1]["role"] != "user":
        messages.pop()
    return messages if all(isinstance(m["content"], str) for m in messages) else []


def _messages(fields: dict[str, Any]) -> list[dict[str, Any]]:
    if turns := fields.get("messages") or fields.get("conversations"):
        return [_message(fields_of(turn)) for turn in turns]
    if isinstance(fields.get("turns"), list):
        return [{"role": "user", "content": fields["turns"][0]}]
    if isinstance(body := fields.get("body"), dict) and not fields.keys() & TEXT_KEYS:
        return _messages(fields_of(body) | {"body": None})
    text = next(fields[key] for key in TEXT_KEYS if key in fields)
    if isinstance(text, list):
        return [_message(fields_of(turn)) for turn in text]
    if "instruction" in fields and fields.get("input"):
        text += "\n\n" + fields["input"]
    return [{"role": "user", "content": text}]


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    role = (turn.get("role") or turn["from"]).lower()
    content = turn.get("content", turn.get("value", ""))
    if isinstance(content, list):
        content = "".join(fields_of(part).get("text", "") for part in content)
    return {"role": _ROLES.get(role, role), "content": content}
