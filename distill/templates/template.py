"""Renders prompts as the target is served them, with its own chat template and one BOS."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2

from distill.llamacpp import Model
from distill.templates.fallback import fallback_template
from distill.templates.sandbox import Sandbox
from distill.util.errors import DistillError

Messages = list[dict[str, Any]]

SYSTEM = ("system", "developer")
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe", "description": "x", "parameters": _PARAMETERS},
}

_KEY = "tokenizer.chat_template"
_SLOT = "DRAFTSMITHSLOT"
# A template may take a later system turn in only some of these places.
_LATER_SYSTEM = (
    "system system user",
    "system user system",
    "user assistant system user",
    "system user assistant system user",
)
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


def _joined(role: str, messages: Messages) -> dict[str, str]:
    return {"role": role, "content": "\n\n".join(message["content"] for message in messages)}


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
        self.source: str = source or model.file.get(_KEY) or fallback_template(model)
        self.source_with_tools: str = source or model.file.get(f"{_KEY}.tool_use") or self.source
        self._jinja = self._compiled(self.source)
        self._probes: dict[tuple[str, bool], bool] = {}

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

    def render(self, messages: Messages, tools: list[Any] | None = None, **values: Any) -> str:
        return self._rendered(self._adapted(messages, bool(tools)), tools=tools or None, **values)

    def _adapted(self, messages: Messages, with_tools: bool) -> Messages:
        """Moves the system's words where the template would refuse or drop them.

        Later system turns join the first. Failing that, the user's first turn carries them all.
        """
        messages = [m | {"role": "system"} if m["role"] in SYSTEM else m for m in messages]
        system = [message for message in messages if message["role"] == "system"]
        rest = [message for message in messages if message["role"] != "system"]
        if not system:
            return messages
        if not self._shows_system_turns("system user", with_tools):
            first = [rest.pop(0)] if rest and rest[0]["role"] == "user" else []
            return [_joined("user", system + first), *rest]
        has_later = any(message["role"] == "system" for message in messages[1:])
        if has_later and not all(self._shows_system_turns(r, with_tools) for r in _LATER_SYSTEM):
            return [_joined("system", system), *rest]
        return messages

    def _shows_system_turns(self, roles: str, with_tools: bool) -> bool:
        if (roles, with_tools) not in self._probes:
            turns = [
                {"role": role, "content": f"{_SLOT}{n}" if role == "system" else "Hello"}
                for n, role in enumerate(roles.split())
            ]
            text = ""
            with suppress(DistillError):
                text = self._rendered(turns, tools=[PROBE_TOOL] if with_tools else None)
            shown = (turn["content"] in text for turn in turns if turn["role"] == "system")
            self._probes[roles, with_tools] = all(shown)
        return self._probes[roles, with_tools]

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
