"""Works out a request's prompt and grammar, and turns the growing answer into deltas."""

import secrets
import string
from dataclasses import dataclass, replace
from functools import cached_property

from distill.decode.grammars import Grammar
from distill.llamacpp.vocabulary.guidance import guidance_tokenizer
from distill.server.chat.grammar import answer_grammar
from distill.server.chat.layout import Layout
from distill.server.chat.parsing import Parser, Part
from distill.server.requests import Chat
from distill.templates.deriving import ID_LENGTH
from distill.templates.formats import HERMES, USUAL_THINKING, thinking_format
from distill.templates.parameters import Parameters
from distill.templates.prompting import Prompter
from distill.templates.template import Template


@dataclass(frozen=True)
class Turn:
    prompt: list[int]
    layout: Layout
    begun: str  # The prompt ends in this start of the answer.
    continued: str  # So much of that is the client's text.
    grammar: Grammar | None
    reasoning_format: str

    @property
    def is_parsed(self) -> bool:
        return self.layout.is_constrained or self.reasoning_format != "none"


class Turns:
    def __init__(self, template: Template, reasoning_format: str) -> None:
        self._template = template
        self._reasoning_format = reasoning_format
        self._prompter = Prompter(template)
        self._thinking = thinking_format(template.source)

    def next_of(self, request: Chat) -> Turn:
        turns = [message.for_template() for message in request.messages]
        continued = turns.pop()["content"] if request.continues else ""
        if request.callable_tools():
            self._prompter.require_format()
        text = self._prompter.render(turns, request.listed_tools(), request.template_values())
        reasoning = request.reasoning_format or self._reasoning_format
        layout = self._layout(request, text)
        thinking = layout.thinking
        # Where thoughts would stand in the content, they would spoil its JSON.
        spoils = reasoning == "none" and (layout.must_call or layout.schema is not None)
        if continued or spoils or request.grammar:  # A grammar holds from the first token.
            text += thinking.closing * layout.is_thinking
            layout = replace(layout, may_think=False, is_thinking=False)
        begun = thinking.leads[0] + continued if continued else ""
        if layout.must_call and len(layout.tools) == 1 and not layout.may_think:
            begun = layout.openings[0].rstrip(" ")  # This counts for nothing in `max_tokens`.
        grammar = None
        if layout.is_constrained:
            written = tuple(self._template.encode_continuation(begun))
            grammar = Grammar(answer_grammar(layout, self._special), written)
        prompt = self._template.encode_start(text + begun)
        return Turn(prompt, layout, begun, continued, grammar, reasoning)

    def _layout(self, request: Chat, prompt: str) -> Layout:
        thinking = self._thinking or USUAL_THINKING
        tools = request.callable_tools()
        schema = request.answer_schema()
        several = request.parallel_tool_calls
        if several is None:  # A model that was never taught tools tends to repeat its call.
            several = self._prompter.has_tools
        # A model whose template says nothing of thinking is not expected to, but may.
        may_think = bool(self._thinking) or not (tools or schema is not None)
        has_thought = prompt.rstrip().endswith(thinking.closing) and not any(thinking.leads)
        return Layout(
            thinking=thinking,
            may_think=may_think and not has_thought,
            is_thinking=prompt.rstrip().endswith(thinking.opening),
            calls=self._prompter.require_format() if tools else HERMES,
            tools={name: Parameters(tool) for name, tool in tools.items()},
            must_call=request.must_call,
            several=several and isinstance(request.tool_choice, str),
            schema=schema,
            is_strict=request.is_strict,
        )

    @cached_property
    def _special(self) -> dict[str, int]:
        model = self._template.model
        tokens = filter(guidance_tokenizer(model).is_special_token, range(model.vocab_size))
        return {model.text([token]): token for token in tokens}


class Deltas:
    """Follows one answer, and gives its thoughts, content, calls and arguments as they come."""

    def __init__(self, turn: Turn) -> None:
        self._style = turn.reasoning_format
        self._parser = Parser(turn.layout) if turn.is_parsed else None
        self._begun = turn.begun
        self._known = len(turn.continued)  # The client has so much of the content already.
        self._has_calls = False

    def add(self, piece: str, *, ended: bool) -> list[Part]:
        if not self._parser:
            return [Part("content", piece)] if piece else []
        parts = []
        for kind, text in self._parser.add(self._begun + piece, ended=ended):
            if kind == "content":
                text, self._known = text[self._known :], max(self._known - len(text), 0)
            elif kind == "marked thoughts":
                kind, text = "content", text * (self._style in ("none", "deepseek-legacy"))
            if text and (kind != "thoughts" or self._style != "none"):
                parts.append(Part(kind, text))
            self._has_calls |= kind == "call"
        self._begun = ""
        return parts

    def finish_reason(self, reason: str) -> str:
        if self._parser and self._parser.is_cut_short:
            return "length"
        return "tool_calls" if self._has_calls else reason


def new_call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))
