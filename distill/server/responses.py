"""OpenAI's Responses protocol is answered as a chat. Nothing is stored between requests."""

import time
import uuid
from collections.abc import Iterator
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from distill.engine.events import End, Event, Text
from distill.server.chat.parsing import Part
from distill.server.chat.turn import new_call_id
from distill.server.replies import ChatReply, Json, Reply
from distill.server.requests import Body, Chat, describe
from distill.templates.items import FlatTool, Item, turns_of
from distill.util.errors import BadValue

_ITEMS = {"thoughts": "reasoning", "content": "message"}
_ITEMS |= dict.fromkeys(["call", "arguments"], "function_call")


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


class ResponseReply(Reply):
    """`chat` parses the answer, and counts its tokens."""

    def __init__(self, asked: Responses, chat: ChatReply) -> None:
        self.usage = chat.usage
        self._chat = chat
        self._items: list[_Item] = []
        self._numbers = count()
        self._has_begun = False
        self._response = asked.model_dump(include={"tools", "tool_choice"}, exclude_none=True) | {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": chat.name,
            "parallel_tool_calls": getattr(asked, "parallel_tool_calls", None) is not False,
            "status": "in_progress",
            "output": [],
        }

    def chunks(self, index: int, event: Event) -> Iterator[Json]:
        events = self._events(event) if isinstance(event, Text | End) else ()
        return (one | {"sequence_number": next(self._numbers)} for one in events)

    def last_chunks(self) -> Iterator[Json]:
        whole = self.whole()
        kind = f"response.{whole['status']}"
        yield {"type": kind, "response": whole, "sequence_number": next(self._numbers)}

    def whole(self) -> Json:
        usage = self.usage
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached},
            "output_tokens": usage.written,
            "total_tokens": usage.prompt + usage.written,
        }
        ended: Json = {"status": self._status, "output": [item.whole() for item in self._items]}
        if self._status == "incomplete":
            ended["incomplete_details"] = {"reason": "max_output_tokens"}
        return self._response | ended | {"usage": counts, "timings": usage.timings}

    @property
    def _status(self) -> str:
        return "incomplete" if self._chat.reasons[0] == "length" else "completed"

    def _events(self, event: Text | End) -> Iterator[Json]:
        items = self._items
        if not self._has_begun:
            self._has_begun = True
            yield {"type": "response.created", "response": self._response}
            yield {"type": "response.in_progress", "response": self._response}
        for part in self._chat.parts(0, event):
            if not items or items[-1].kind != _ITEMS[part.kind] or part.kind == "call":
                yield from items[-1].close("completed") if items else ()
                items.append(_Item(part, len(items)))
                yield from items[-1].open()
            if part.kind != "call":
                yield from items[-1].add(part.text)
        if isinstance(event, End) and items:
            yield from items[-1].close(self._status)


class _Item:
    """This is one part of the output: thoughts, a message or a call."""

    def __init__(self, first: Part, index: int) -> None:
        kind = self.kind = _ITEMS[first.kind]
        self._pieces: list[str] = []
        self._fields: Json = {"type": kind, "id": _new_id(kind), "status": "in_progress"}
        self._place: Json = {"item_id": self._fields["id"], "output_index": index}
        if self._is_call:
            self._fields |= {"call_id": new_call_id(), "name": first.text}
            self._stream = "function_call_arguments"
        else:
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            self._fields |= own
            self._place["content_index"] = 0
            self._stream = "output_text" if kind == "message" else "reasoning_text"

    def open(self) -> Iterator[Json]:
        empty: Json = {"arguments": ""} if self._is_call else {"content": []}
        yield self._event("output_item.added", item=self._fields | empty)
        if not self._is_call:
            yield self._event("content_part.added", part=self._part())

    def add(self, text: str) -> Iterator[Json]:
        self._pieces.append(text)
        yield self._event(f"{self._stream}.delta", delta=text, logprobs=[])

    def close(self, status: str) -> Iterator[Json]:
        self._fields["status"] = status
        if self._is_call:
            name = self._fields["name"]
            yield self._event(f"{self._stream}.done", arguments=self._text, name=name)
        else:
            yield self._event(f"{self._stream}.done", text=self._text, logprobs=[])
            yield self._event("content_part.done", part=self._part())
        yield self._event("output_item.done", item=self.whole())

    def whole(self) -> Json:
        return self._fields | (
            {"arguments": self._text} if self._is_call else {"content": [self._part()]}
        )

    @property
    def _text(self) -> str:
        return "".join(self._pieces)

    @property
    def _is_call(self) -> bool:
        return self.kind == "function_call"

    def _part(self) -> Json:
        return {"type": self._stream, "text": self._text, "annotations": []}

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}"} | self._place | fields


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
