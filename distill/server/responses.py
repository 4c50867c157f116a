"""OpenAI's Responses protocol is answered as a chat. Nothing is stored between requests."""

import time
import uuid
from collections.abc import Iterator
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from distill.server.answering import Answering, Part, Usage
from distill.server.requests import Body, Chat, describe
from distill.templates.items import FlatTool, Item, turns_of
from distill.util.errors import BadValue


class Responses(Body):
    """Fields that it shares with a chat, such as `temperature`, are passed on as they are."""

    model_config = Body.model_config | {"extra": "allow"}

    input: str | Annotated[list[Item], Field(min_length=1)]
    instructions: str = ""
    max_output_tokens: int | None = None
    tools: list[FlatTool] = Field([])
    tool_choice: Literal["none", "auto", "required"] | FlatTool = "auto"
    text: dict[Literal["format"], dict[str, Any]] = Field({})
    reasoning: dict[str, str | None] = Field({})
    prompt: None = None
    n: Literal[1] = 1
    stream: bool = False

    def as_chat(self) -> Chat:
        choice = self.tool_choice
        own = {
            "messages": turns_of(self.input, self.instructions),
            "max_completion_tokens": self.max_output_tokens,
            "tools": [{"function": tool.model_dump()} for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else {"function": choice.model_dump()},
            "response_format": self.text.get("format"),
            "reasoning_effort": self.reasoning.get("effort"),
            "reasoning_format": "deepseek",
            "continue_final_message": False,
            "stream": True,
        }
        try:
            return Chat.model_validate((self.model_extra or {}) | own)
        except ValidationError as error:
            raise BadValue(describe(error.errors())) from None


def respond(answering: Answering, request: Responses, usage: Usage) -> Iterator[Part]:
    """Gives the events of a stream, or else the one response."""
    events = _events(answering, request, usage)
    if request.stream:
        return (event | {"sequence_number": n} for n, event in zip(count(), events, strict=False))
    *_, last = events
    return iter([last["response"]])


def _events(answering: Answering, request: Responses, usage: Usage) -> Iterator[Part]:
    chat = request.as_chat()
    response = request.model_dump(include={"tools", "tool_choice"}, exclude_none=True) | {
        "id": _new_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": answering.name,
        "parallel_tool_calls": chat.parallel_tool_calls is not False,
        "status": "in_progress",
        "output": [],
    }
    items: list[_Item] = []
    for chunk in answering.chat(chat, usage):
        (choice,) = chunk["choices"]
        delta = choice["delta"]
        if "role" in delta:
            yield {"type": "response.created", "response": response}
            yield {"type": "response.in_progress", "response": response}
        for kind, text, call in _additions(delta):
            if not items or items[-1].kind != kind or "id" in call:
                yield from items[-1].close("completed") if items else ()
                items.append(_Item(kind, len(items), call))
                yield from items[-1].open()
            yield from items[-1].add(text)
    status = "incomplete" if choice["finish_reason"] == "length" else "completed"
    yield from items[-1].close(status) if items else ()
    counts = {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached},
        "output_tokens": usage.written,
        "total_tokens": usage.prompt + usage.written,
    }
    ended = {"status": status, "output": [item.whole() for item in items], "usage": counts}
    if status == "incomplete":
        ended["incomplete_details"] = {"reason": "max_output_tokens"}
    yield {"type": f"response.{status}", "response": response | ended | {"timings": usage.timings}}


def _additions(delta: Part) -> Iterator[tuple[str, str, Part]]:
    for kind, part in (("reasoning", "reasoning_content"), ("message", "content")):
        if part in delta:
            yield kind, delta[part], {}
    for call in delta.get("tool_calls", ()):
        yield "function_call", call["function"]["arguments"], call


class _Item:
    """This is one part of the output: thoughts, a message or a call."""

    def __init__(self, kind: str, index: int, call: Part) -> None:
        self.kind = kind
        self._text = ""
        self._fields: Part = {"type": kind, "id": _new_id(kind), "status": "in_progress"}
        self._place: Part = {"item_id": self._fields["id"], "output_index": index}
        if self._is_call:
            self._fields |= {"call_id": call["id"], "name": call["function"]["name"]}
            self._stream = "function_call_arguments"
        else:
            own: Part = {"role": "assistant"} if kind == "message" else {"summary": []}
            self._fields |= own
            self._place["content_index"] = 0
            self._stream = "output_text" if kind == "message" else "reasoning_text"

    def open(self) -> Iterator[Part]:
        empty: Part = {"arguments": ""} if self._is_call else {"content": []}
        yield self._event("output_item.added", item=self._fields | empty)
        if not self._is_call:
            yield self._event("content_part.added", part=self._part())

    def add(self, text: str) -> Iterator[Part]:
        self._text += text
        if text:
            yield self._event(f"{self._stream}.delta", delta=text, logprobs=[])

    def close(self, status: str) -> Iterator[Part]:
        self._fields["status"] = status
        if self._is_call:
            name = self._fields["name"]
            yield self._event(f"{self._stream}.done", arguments=self._text, name=name)
        else:
            yield self._event(f"{self._stream}.done", text=self._text, logprobs=[])
            yield self._event("content_part.done", part=self._part())
        yield self._event("output_item.done", item=self.whole())

    def whole(self) -> Part:
        return self._fields | (
            {"arguments": self._text} if self._is_call else {"content": [self._part()]}
        )

    @property
    def _is_call(self) -> bool:
        return self.kind == "function_call"

    def _part(self) -> Part:
        return {"type": self._stream, "text": self._text, "annotations": []}

    def _event(self, name: str, /, **fields: object) -> Part:
        return {"type": f"response.{name}"} | self._place | fields


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
