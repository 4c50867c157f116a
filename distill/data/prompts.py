"""`--data` and `--prompts` share this reader."""

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from itertools import islice
from pathlib import Path

from distill.data.reading.containers import rows_of
from distill.data.reading.rows import TEXT_KEYS, Skipped
from distill.data.reading.shapes import conversation, fields_of
from distill.llamacpp.template import Messages, Template
from distill.util.errors import DistillError
from distill.util.progress import note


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


def stream_prompts(source: str | Path) -> Iterator[Prompt]:
    """At the end it says how many rows it used, and why it skipped any."""
    skipped = Skipped()
    used = 0
    lacking = ""
    for place, row in rows_of(source, skipped):
        if messages := conversation(fields := fields_of(row)):
            yield (prompt := Prompt(messages, str(fields.get("category") or "all")))
            if prompt.is_blank:  # still given, since a run's fingerprint counts it
                skipped.add("blank", place)
            used += not prompt.is_blank
        else:
            skipped.add("with no prompt", place)
            lacking = lacking or f"{place} has no prompt (found: {', '.join(fields)[:300]})"
    if lacking and not used:
        raise DistillError(
            f"{lacking}. Give each row a user's text in one of: messages, conversations, turns, "
            f"{', '.join(TEXT_KEYS)}."
        )
    if not used:
        raise DistillError(f"{source} holds no prompts.{skipped} Put one on each line.")
    note(f"Read {used} prompts from {source}.{skipped}")


def read_prompts(source: str | Path, limit: int | None = None) -> list[Prompt]:
    found = (prompt for prompt in stream_prompts(source) if not prompt.is_blank)
    return list(islice(found, limit))


def fitting(prompts: list[Prompt], template: Template, room: int) -> list[Prompt]:
    """Keeps the prompts of at most `room` tokens."""
    kept = [prompt for prompt in prompts if 0 < len(template.encode(prompt.messages)) <= room]
    if prompts and not kept:
        raise DistillError(
            f"no prompt fits: the context leaves {max(room, 0)} tokens for one. "
            "Raise --context, lower --max-tokens, or shorten the prompts."
        )
    if len(kept) < len(prompts):
        note(f"Skipped {len(prompts) - len(kept)} prompts of over {room} tokens; see --context.")
    return kept
