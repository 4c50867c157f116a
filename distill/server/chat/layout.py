"""Says what one request's answer may consist of."""

from dataclasses import dataclass
from functools import cached_property

from distill.decode.grammars import Schema
from distill.templates.formats import CallFormat, ThinkingFormat
from distill.templates.parameters import Parameters


@dataclass(frozen=True)
class Layout:
    thinking: ThinkingFormat
    may_think: bool
    is_thinking: bool  # The prompt has opened the thinking.
    calls: CallFormat
    tools: dict[str, Parameters]  # that may be called
    must_call: bool
    several: bool
    schema: Schema | None
    is_strict: bool  # A schema that can't be enforced in full is refused.

    @property
    def is_constrained(self) -> bool:
        return bool(self.tools) or self.schema is not None

    @cached_property
    def openings(self) -> list[str]:
        return [opening for name in self.tools for opening in self.calls.openings(name)]

    @property
    def markers(self) -> list[str]:
        """Lists the texts that the parser must see, though a token in them may have no text."""
        thinking = self.thinking
        calls = self.calls.texts if self.tools else []
        return [thinking.opening, thinking.closing, *thinking.leads, *calls]
