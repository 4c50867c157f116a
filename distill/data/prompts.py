"""`--data` and `--prompts` share this reader."""

import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from distill.data.reading.containers import rows_of
from distill.data.reading.rows import CHAT_KEYS, TEXT_KEYS, Skipped
from distill.data.reading.shapes import conversation, fields_of
from distill.templates.template import Messages, Template
from distill.util.errors import DistillError
from distill.util.progress import note

Reading = Callable[[dict[str, Any]], Messages]


@dataclass(frozen=True)
class Prompt:
    messages: Messages
    category: str = "all"

    @property
    def is_blank(self) -> bool:
        return not any(message["content"].strip() for message in self.messages)


def built_in_prompts() -> list[Prompt]:
    """Categories take turns, so that any first few are a fair sample."""
    by_category = tomllib.loads((files(__package__) / "prompts.toml").read_text("utf-8"))
    return [
        Prompt([{"role": "user", "content": text}], category)
        for texts in zip(*by_category.values(), strict=True)
        for category, text in zip(by_category, texts, strict=True)
    ]


def stream_prompts(
    source: str | Path, limit: int | None = None, reading: Reading = conversation
) -> Iterator[Prompt]:
    """At the end it says how many rows it used, and why it skipped any."""
    skipped = Skipped()
    used = 0
    lacking = ""
    for place, row in rows_of(source, skipped):
        if messages := reading(fields := fields_of(row)):
            yield (prompt := Prompt(messages, str(fields.get("category") or "all")))
            if prompt.is_blank:  # It is still given, since a run's fingerprint counts it.
                skipped.add("blank", place)
            used += not prompt.is_blank
            if used == limit:
                break
        else:
            skipped.add("with no prompt", place)
            lacking = lacking or _lacking(place, fields)
    if not used:
        raise DistillError(lacking or f"{source} holds no prompts.{skipped} Put one on each line.")
    note(f"Read {used} prompts from {source}.{skipped}")


def _lacking(place: str, fields: dict[str, Any]) -> str:
    if key := next((key for key in (*CHAT_KEYS, *TEXT_KEYS) if key in fields), None):
        return (
            f"{place} has no prompt: its {key} is {fields[key]!r:.100}. Give a text, or a list of "
            'messages with a user\'s turn, such as {"role": "user", "content": "Hello"}.'
        )
    return (
        f"{place} has no prompt (found: {', '.join(fields)[:300]}). Give each row a user's text "
        f"in one of: messages, conversations, turns, {', '.join(TEXT_KEYS)}."
    )


def read_prompts(source: str | Path, limit: int | None = None) -> list[Prompt]:
    return [prompt for prompt in stream_prompts(source, limit) if not prompt.is_blank][:limit]


class Encoder:
    """Tokenises prompts, and counts those that are too long or that the chat template refuses."""

    def __init__(self, template: Template, room: int) -> None:
        self._template = template
        self._room = room
        self.skipped = Skipped()
        self.refusal: DistillError | None = None

    def __call__(self, prompt: Prompt) -> list[int]:
        """Gives no tokens for a prompt that can't be used."""
        place = f"{prompt.messages[-1]['content'][:40]!r}"
        try:
            tokens = self._template.encode(prompt.messages)
        except DistillError as error:
            self.refusal = error
            self.skipped.add("prompts that the chat template refuses", place)
            return []
        if len(tokens) > self._room:
            self.skipped.add(f"prompts of over {self._room} tokens", place)
            return []
        return tokens


def fitting(prompts: list[Prompt], template: Template, room: int) -> list[Prompt]:
    """Keeps the prompts that the template takes, of at most `room` tokens."""
    encode = Encoder(template, room)
    kept = list(filter(encode, prompts))
    if prompts and not kept:
        raise encode.refusal or DistillError(
            f"no prompt fits: the context leaves {max(room, 0)} tokens for one. "
            "Raise --context, lower --max-tokens, or shorten the prompts."
        )
    if skipped := str(encode.skipped).strip():
        note(skipped if encode.refusal else f"{skipped} See --context.")
    return kept
