"""`--data` and `--prompts` share this reader."""

import json
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

from distill.data.reading.containers import rows_of
from distill.data.reading.rows import CHAT_KEYS, TEXT_KEYS, Skipped
from distill.data.reading.shapes import completion_prompts, conversation
from distill.data.reading.values import Unreadable, fields_of
from distill.templates.prompting import Prompter
from distill.templates.template import Messages, Template
from distill.util.errors import DistillError
from distill.util.progress import note


@dataclass(frozen=True)
class Prompt:
    messages: Messages
    category: str = "all"
    tools: list[dict[str, Any]] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)  # for the chat template
    is_raw: bool = False  # Its one message is text to continue, outside the chat template.

    @classmethod
    def of(cls, text: str, category: str = "all") -> "Prompt":
        return cls([{"role": "user", "content": text}], category)

    @property
    def identity(self) -> Messages | str:
        """Gives all that decides its tokens. Runs store a digest of this."""
        extras = self.tools, self.values, self.is_raw
        if not any(extras) and all(len(message) == 2 for message in self.messages):
            return self.messages
        return json.dumps([self.messages, *extras])  # A template shows the order of keys.

    def tokens(self, template: Template) -> list[int]:
        """Gives the tokens that the server would make of the same request."""
        if self.is_raw:
            return template.encode_start(self.messages[0]["content"])
        text = Prompter(template).render(self.messages, self.tools, self.values)
        return template.encode_start(text)

    @property
    def is_blank(self) -> bool:
        return not any(message["content"].strip() for message in self.messages)


def built_in_prompts() -> list[Prompt]:
    """Categories take turns, so that any first few are a fair sample."""
    by_category = tomllib.loads((files(__package__) / "prompts.toml").read_text("utf-8"))
    return [
        Prompt.of(text, category)
        for texts in zip(*by_category.values(), strict=True)
        for category, text in zip(by_category, texts, strict=True)
    ]


def stream_prompts(source: str | Path, limit: int | None = None) -> Iterator[Prompt]:
    """At the end it says how many rows it used, and why it skipped any."""
    skipped = Skipped()
    used = 0
    lacking = ""
    for place, row in rows_of(source, skipped):
        try:
            prompts = _prompts_in(fields := fields_of(row))
        except Unreadable as error:
            skipped.add("that can't be read whole", f"{place} ({error})")
            lacking = lacking or f"{place} can't be read whole ({error}). Mend or remove it."
            continue
        if not prompts:
            skipped.add("with no prompt", place)
            lacking = lacking or _lacking(place, fields)
        for prompt in prompts:
            yield prompt
            if prompt.is_blank:  # It is still given, since a run's fingerprint counts it.
                skipped.add("blank", place)
            used += not prompt.is_blank
        if limit and used >= limit:
            break
    if not used:
        raise DistillError(lacking or f"{source} holds no prompts.{skipped} Put one on each line.")
    note(f"Read {used} prompts from {source}.{skipped}")


def _prompts_in(fields: dict[str, Any]) -> list[Prompt]:
    category = str(fields.get("category") or "").strip() or "all"
    if texts := completion_prompts(fields):
        return [Prompt([{"role": "user", "content": t}], category, is_raw=True) for t in texts]
    if not (chat := conversation(fields)):
        return []
    # The role stays as it was written, as the fingerprints of stored runs have it.
    messages = [message.for_template() | {"role": message.role} for message in chat.messages]
    return [Prompt(messages, category, chat.listed_tools(), chat.template_values())]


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
            tokens = prompt.tokens(self._template)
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
