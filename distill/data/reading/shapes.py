"""Turns a row, in any of the usual shapes, into a conversation that ends in a user's turn."""

from typing import Any

from distill.data.reading.rows import TEXT_KEYS

_ROLES = {"human": "user", "prompter": "user", "gpt": "assistant"}


def fields_of(row: Any) -> dict[str, Any]:
    """A null, or pandas' NaN, is a column that only other rows have."""
    if not isinstance(row, dict):
        return {"text": row}
    return {str(key).strip().lower(): v for key, v in row.items() if v is not None and v == v}


def conversation(fields: dict[str, Any]) -> list[dict[str, str]]:
    """Gives no messages if there is no prompt in the row."""
    try:
        messages = _messages(fields)
    except (LookupError, TypeError, AttributeError, StopIteration):
        return []
    while messages and messages[-1]["role"] != "user":  # The teacher writes its own answer.
        messages.pop()
    return messages


def _messages(fields: dict[str, Any]) -> list[dict[str, str]]:
    turns = fields.get("messages") or fields.get("conversations") or fields.get("conversation")
    key = next((key for key in TEXT_KEYS if key in fields), "")
    if isinstance(turns, list):
        messages = list(map(_message, turns))
    elif isinstance(fields.get("turns"), list):
        messages = [{"role": "user", "content": _text(fields["turns"][0])}]
    elif not key:
        return _messages(fields_of(fields["body"]) if isinstance(fields["body"], dict) else {})
    elif isinstance(fields[key], list):  # The prompt is itself a conversation.
        messages = list(map(_message, fields[key]))
    else:
        role = "assistant" if fields.get("role") == "assistant" else "user"
        messages = [{"role": role, "content": _with_passages(fields, key)}]
    system = _text(fields.get("system") or fields.get("system_prompt") or "")
    if system.strip() and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def _with_passages(fields: dict[str, Any], key: str) -> str:
    text = _text(fields[key])
    for passage in (fields.get(name) for name in ("input", "context", "passage")):
        parts = passage if isinstance(passage, list) else [passage]
        passage = "\n\n".join(part for part in parts if isinstance(part, str))
        # A `prompt` or `text` has often been put together from the other columns.
        if passage and not (key in ("prompt", "text") and passage.strip() in text):
            text += "\n\n" + passage
    return text


def _message(turn: Any) -> dict[str, str]:
    turn = fields_of(turn)
    role = (turn.get("role") or turn["from"]).lower()
    return {"role": _ROLES.get(role, role), "content": _text(turn)}


def _text(value: Any) -> str:
    """Gives the words in a string, an object or a list of parts. A picture has none."""
    if isinstance(value, dict):
        found = fields_of(value)
        return _text(found.get("content", found.get("value", found.get("text", ""))))
    if isinstance(value, list):
        return "\n".join(filter(None, map(_text, value)))
    if not isinstance(value, str):
        raise TypeError
    return value
