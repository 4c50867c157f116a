"""Renders prompts as the target is served them, with its own chat template and one BOS."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2

from distill.llamacpp import Model
from distill.llamacpp.sandbox import Sandbox
from distill.util.errors import DistillError

Messages = list[dict[str, str]]

_KEY = "tokenizer.chat_template"
_SLOT = "DRAFTSMITHSLOT"
_SYSTEM = ("system", "developer")
_FAILURES = (
    jinja2.TemplateError,
    TypeError,
    ValueError,
    LookupError,
    ArithmeticError,
    RecursionError,
)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Template:
    """A base model has no template: its prompts are plain text to continue.

    The date is fixed unless a `clock` is given, so that a run gives the same text on any day.
    `source` stands in for the model's own templates.
    """

    def __init__(
        self,
        model: Model,
        thinking: bool | None = None,
        clock: Callable[[], datetime] = lambda: datetime(2026, 1, 1),
        source: str | None = None,
    ) -> None:
        self.model = model
        self._clock = clock
        self._values: dict[str, Any] = {"tools": None, "documents": None}  # as in transformers
        self._values["add_generation_prompt"] = True
        if thinking is not None:
            self._values["enable_thinking"] = thinking
        self.source: str = source or model.file.get(_KEY, "")
        self.source_with_tools: str = source or model.file.get(f"{_KEY}.tool_use") or self.source
        self._jinja = self._compiled(self.source)

    @cached_property
    def _with_tools(self) -> jinja2.Template | None:
        return self._compiled(self.source_with_tools)

    def _compiled(self, source: str) -> jinja2.Template | None:
        try:
            return Sandbox().from_string(source) if source else None
        except _FAILURES as error:
            raise self._broken(error) from None

    @cached_property
    def thinks(self) -> bool | None:
        """Says which mode it renders in, or None if the template has no switch for thinking."""
        turn = [{"role": "user", "content": "Hello"}]
        with suppress(DistillError):
            on, off = (self.render(turn, enable_thinking=mode) for mode in (True, False))
            return None if on == off else self.render(turn) == on
        return None

    @cached_property
    def takes_system_turn(self) -> bool:
        turns = [{"role": "system", "content": _SLOT}, {"role": "user", "content": "Hello"}]
        with suppress(DistillError):
            return _SLOT in self._rendered(turns)
        return False

    def adapted(self, messages: Messages) -> Messages:
        """Where the template refuses or drops a system turn, the user's first turn carries it."""
        system = [message for message in messages if message["role"] in _SYSTEM]
        if not system or self.takes_system_turn:
            return [m | {"role": "system"} if m["role"] in _SYSTEM else m for m in messages]
        rest = [message for message in messages if message["role"] not in _SYSTEM]
        first = [rest.pop(0)] if rest and rest[0]["role"] == "user" else []
        text = "\n\n".join(message["content"] for message in system + first)
        return [{"role": "user", "content": text}, *rest]

    def render(self, messages: Messages, tools: list[Any] | None = None, **values: Any) -> str:
        return self._rendered(self.adapted(messages), tools=tools or None, **values)

    def _rendered(self, messages: Messages, **values: Any) -> str:
        if not (template := self._with_tools if values.get("tools") else self._jinja):
            return "\n\n".join(message["content"] for message in messages)
        try:
            return template.render(
                messages=messages,
                bos_token=self.model.text([self.model.bos]),
                eos_token=self.model.text([self.model.eos]),
                raise_exception=_refuse,
                strftime_now=self._clock().strftime,
                **self._values | values,
            )
        except _FAILURES as error:
            raise self._broken(error) from None

    def around_user_turn(self) -> tuple[str, str]:
        """Gives the text before and after a lone user message."""
        before, _, after = self.render([{"role": "user", "content": _SLOT}]).partition(_SLOT)
        return before, after

    def between_turns(self) -> str | None:
        """Gives the text from the end of an answer to the next user message, if there is any."""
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
        tokens = self.model.tokenize(text)
        bos = self.model.vocabulary.added_bos
        return tokens if bos is None or tokens[:1] == [bos] else [bos, *tokens]

    def encode_continuation(self, text: str) -> list[int]:
        """Encodes it without the space that SentencePiece puts at the start of a text."""
        anchor = self.model.tokenize("a")
        joined = self.model.tokenize("a" + text)
        return (
            joined[len(anchor) :] if joined[: len(anchor)] == anchor else self.model.tokenize(text)
        )

    def _broken(self, error: Exception) -> DistillError:
        return DistillError(
            f"the chat template of {self.model.name} failed: {error}. "
            "Change the prompts to suit it, or use a file with a working template."
        )
