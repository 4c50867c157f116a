"""Works out a request's prompt and grammar, and turns the growing answer into deltas."""

import secrets
import string
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from distill.decode.grammars import Grammar
from distill.llamacpp.guidance import guidance_tokenizer
from distill.server.chat.grammar import answer_grammar
from distill.server.chat.layout import Layout
from distill.server.chat.parsing import Parsed, parse
from distill.server.requests import Chat
from distill.templates.formats import USUAL_THINKING, thinking_format
from distill.templates.prompting import ID_LENGTH, Prompter
from distill.templates.template import Template

Delta = dict[str, Any]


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
        text = self._prompter.render(turns, request.listed_tools(), request.template_values())
        reasoning = request.reasoning_format or self._reasoning_format
        layout = self._layout(request, text)
        thinking = layout.thinking
        # Where thoughts would stand in the content, they would spoil its JSON.
        spoils = reasoning == "none" and (layout.must_call or layout.schema is not None)
        if continued or spoils or request.grammar:  # A grammar holds from the first token.
            text += thinking.closing * layout.is_thinking
            layout = replace(layout, may_think=False, is_thinking=False)
        begun = thinking.lead + continued if continued else ""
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
        has_thought = prompt.rstrip().endswith(thinking.closing) and not thinking.lead
        return Layout(
            thinking=thinking,
            may_think=may_think and not has_thought,
            is_thinking=prompt.rstrip().endswith(thinking.opening),
            calls=self._prompter.format,
            tools=tools,
            must_call=request.must_call,
            several=several and isinstance(request.tool_choice, str),
            schema=schema,
        )

    @cached_property
    def _special(self) -> dict[str, int]:
        model = self._template.model
        tokens = filter(guidance_tokenizer(model).is_special_token, range(model.vocab_size))
        return {model.text([token]): token for token in tokens}


class Deltas:
    """Follows one answer."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._text = turn.begun
        self._sent = Parsed(content=turn.continued)

    def add(self, piece: str, *, ended: bool) -> Delta:
        if not self._turn.is_parsed:
            return {"content": piece} if piece else {}
        self._text += piece
        sent = self._sent
        now = parse(self._text, self._turn.layout, ended=ended)
        style = self._turn.reasoning_format
        if style in ("none", "deepseek-legacy"):
            now.content = now.marked_thoughts + now.content
        now.content = max(now.content, sent.content, key=len)  # A last space may be held back.
        self._sent = now
        delta = {
            "reasoning_content": now.thoughts[len(sent.thoughts) :] if style != "none" else "",
            "content": now.content[len(sent.content) :],
            "tool_calls": _new_calls(sent, now),
        }
        return {name: value for name, value in delta.items() if value}

    def finish_reason(self, reason: str) -> str:
        if self._sent.is_cut_short:
            return "length"
        return "tool_calls" if self._sent.calls else reason


def _new_calls(sent: Parsed, now: Parsed) -> list[Delta]:
    """A call's id and name are sent once, since clients join whatever comes."""
    deltas: list[Delta] = []
    for index, (name, arguments) in enumerate(now.calls):
        if index >= len(sent.calls):
            function = {"name": name, "arguments": arguments}
            deltas.append(
                {"index": index, "id": _new_id(), "type": "function", "function": function}
            )
        elif more := arguments[len(sent.calls[index][1]) :]:
            deltas.append({"index": index, "function": {"arguments": more}})
    return deltas


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))
