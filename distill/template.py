"""Prompts as the target is served them: its own chat template, and one BOS."""

import json
from datetime import datetime
from typing import NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from distill.errors import DistillError
from distill.llamacpp import Model

Messages = list[dict[str, str]]

_SLOT = "DRAFTSMITHSLOT"


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Template:
    """A base model has no template: its prompts are plain text to continue."""

    def __init__(self, model: Model) -> None:
        self.model = model
        source = model.file.get("tokenizer.chat_template")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(
            value, **({"ensure_ascii": False} | options)
        )
        try:
            self._jinja = environment.from_string(source) if source else None
        except jinja2.TemplateError as error:
            raise self._broken(error) from None

    @property
    def is_chat(self) -> bool:
        return self._jinja is not None

    def render(self, messages: Messages) -> str:
        if self._jinja is None:
            return "\n\n".join(message["content"] for message in messages)
        try:
            return self._jinja.render(
                messages=messages,
                add_generation_prompt=True,
                bos_token=self.model.text([self.model.bos]),
                eos_token=self.model.text([self.model.eos]),
                raise_exception=_refuse,
                strftime_now=datetime.now().strftime,
            )
        except (jinja2.TemplateError, TypeError, OverflowError) as error:
            raise self._broken(error) from None

    def around_user_turn(self) -> tuple[str, str]:
        """The text before and after a lone user message."""
        before, _, after = self.render([{"role": "user", "content": _SLOT}]).partition(_SLOT)
        return before, after

    def between_turns(self) -> str | None:
        """The text from the end of an answer to the next user message, if the template has any."""
        roles = {"user": "first", "assistant": _SLOT}
        messages = [{"role": role, "content": content} for role, content in roles.items()]
        try:
            parts = self.render([*messages, {"role": "user", "content": _SLOT}]).split(_SLOT)
        except DistillError:
            return None
        return parts[1] if len(parts) == 3 else None

    def encode(self, messages: Messages) -> list[int]:
        return self.encode_start(self.render(messages))

    def encode_start(self, text: str) -> list[int]:
        tokens, bos = self.model.tokenize(text), self.model.vocabulary.added_bos
        return tokens if bos is None or tokens[:1] == [bos] else [bos, *tokens]

    def encode_continuation(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts at the start of a text."""
        anchor, joined = self.model.tokenize("a"), self.model.tokenize("a" + text)
        return (
            joined[len(anchor) :] if joined[: len(anchor)] == anchor else self.model.tokenize(text)
        )

    def _broken(self, error: Exception) -> DistillError:
        return DistillError(
            f"the chat template of {self.model.name} failed: {error}. "
            "Change the prompts to suit it, or use a file with a working template."
        )
