"""Says what one request's answer may consist of."""

from dataclasses import dataclass
from functools import cached_property

from distill.decode.grammars import Schema
from distill.templates.formats import CallFormat, ThinkingFormat
from distill.templates.lark import markers_in
from distill.templates.messages import Function


@dataclass(frozen=True)
class Layout:
    thinking: ThinkingFormat
    may_think: bool
    is_thinking: bool  # The prompt has opened the thinking.
    calls: CallFormat
    tools: dict[str, Function]  # that may be called
    must_call: bool
    several: bool
    schema: Schema | None

    @property
    def is_constrained(self) -> bool:
        return bool(self.tools) or self.schema is not None

    @cached_property
    def openings(self) -> list[str]:
        return [opening for name in self.tools for opening in self.calls.openings(name)]

    @property
    def markers(self) -> list[str]:
        """Lists what the parser must see, though it may be a token that has no text."""
        form = self.calls
        parts = [*vars(self.thinking).values(), *self.openings]
        return markers_in(" ".join([*parts, form.tail, form.encoding.markers]))
