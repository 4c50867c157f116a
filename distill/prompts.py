"""One reader for `--data` and `--prompts`."""

import json
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from distill.errors import DistillError
from distill.progress import note
from distill.template import Messages, Template

_TEXT_KEYS = ("prompt", "question", "instruction", "text")
_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Prompt:
    messages: Messages
    category: str = "all"


def built_in_prompts() -> list[Prompt]:
    """Categories take turns, so that any first few are a fair sample."""
    by_category = tomllib.loads((files("distill") / "prompts.toml").read_text("utf-8"))
    return [
        Prompt([{"role": "user", "content": text}], category)
        for texts in zip(*by_category.values(), strict=True)
        for category, text in zip(by_category, texts, strict=True)
    ]


def read_prompts(path: Path) -> list[Prompt]:
    """JSON Lines, a JSON array, or text with a prompt on each line."""
    if not path.is_file():
        raise DistillError(f"there is no file at {path}. Give a .jsonl, .json or .txt of prompts.")
    if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".gz"):
        raise DistillError(f"{path} can't be read. Save the prompts as .jsonl, .json or .txt.")
    data = path.read_bytes()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeError:
        raise DistillError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    prompts = [_prompt(row, f"{path}, {place}") for place, row in _rows(path, text)]
    if not prompts:
        raise DistillError(f"{path} holds no prompts. Put one on each line.")
    return prompts


def fitting(prompts: list[Prompt], template: Template, room: int) -> list[Prompt]:
    """The prompts of at most `room` tokens."""
    kept = [prompt for prompt in prompts if 0 < len(template.encode(prompt.messages)) <= room]
    if prompts and not kept:
        raise DistillError(
            f"no prompt fits: the context leaves {max(room, 0)} tokens for one. "
            "Raise --context, lower --max-tokens, or shorten the prompts."
        )
    if len(kept) < len(prompts):
        note(f"Skipped {len(prompts) - len(kept)} prompts of over {room} tokens; see --context.")
    return kept


def _rows(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    suffix, start = path.suffix.lower(), text.lstrip()[:1]
    is_json = suffix in (".json", ".jsonl", ".ndjson") or (suffix != ".txt" and start in ("[", "{"))
    if is_json and start == "[":
        yield from ((f"item {n}", row) for n, row in enumerate(_json(text, str(path)), 1))
        return
    for number, line in enumerate(text.replace("\r\n", "\n").split("\n"), 1):
        if line.strip():
            yield f"line {number}", _json(line, f"{path}, line {number}") if is_json else line


def _json(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DistillError(f"{place} is not valid JSON ({error}). Mend or remove it.") from None


def _prompt(row: Any, place: str) -> Prompt:
    fields = (
        {key.lower(): value for key, value in row.items()}
        if isinstance(row, dict)
        else {"text": row}
    )
    try:
        messages = _messages(fields)
    except (KeyError, IndexError, TypeError, AttributeError):
        messages = []
    while messages and messages[-1]["role"] != "user":  # the teacher writes its own answer
        messages.pop()
    if not messages or not all(isinstance(message["content"], str) for message in messages):
        raise DistillError(
            f"{place} has no prompt (found: {', '.join(fields)}). Give each row a user's text in "
            f"one of: messages, conversations, turns, {', '.join(_TEXT_KEYS)}."
        )
    return Prompt(messages, str(fields.get("category") or "all"))


def _messages(fields: dict[str, Any]) -> Messages:
    if "messages" in fields:
        return [
            {"role": m["role"], "content": _content(m.get("content"))} for m in fields["messages"]
        ]
    if "conversations" in fields:
        turns = fields["conversations"]
        return [{"role": _ROLES.get(t["from"], t["from"]), "content": t["value"]} for t in turns]
    if isinstance(fields.get("turns"), list):
        return [{"role": "user", "content": fields["turns"][0]}]
    text = [fields[key] for key in _TEXT_KEYS if key in fields][0]  # noqa: RUF015
    if "instruction" in fields and fields.get("input"):
        text += "\n\n" + fields["input"]
    return [{"role": "user", "content": text}]


def _content(content: Any) -> Any:
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content)
    return content or ""
