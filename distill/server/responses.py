"""OpenAI's Responses protocol is answered as a chat. Nothing is stored between requests."""

import json
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from distill.engine.events import End, Event, Text
from distill.server.chat.parsing import Part
from distill.server.chat.turn import new_call_id
from distill.server.replies import ChatReply, Json, Reply
from distill.server.requests import Body, Chat, describe
from distill.server.response_tools import Offered, offered
from distill.templates.items import Item, full_name, turns_of
from distill.util.errors import BadValue

_ITEMS = {"thoughts": "reasoning", "content": "message"}
_ITEMS |= dict.fromkeys(["call", "arguments"], "function_call")


class Responses(Body):
    """Fields that it shares with a chat, such as `temperature`, are passed on as they are."""

    model_config = Body.model_config | {"extra": "allow"}

    input: str | Annotated[list[Item], Field(min_length=1)]
    instructions: str = ""
    max_output_tokens: int | None = None
    tools: list[dict[str, Any]] = Field([])
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    text: dict[str, Any] = Field({})  # Its verbosity is a hint, which no template takes.
    reasoning: dict[str, str | None] = Field({})
    prompt: None = None
    n: Literal[1] = 1
    stream: bool = False

    def as_chat(self) -> Chat:
        choice: Any = self.tool_choice
        if isinstance(choice, dict):
            name = full_name(str(choice.get("namespace") or ""), str(choice.get("name")))
            choice = {"function": {"name": name}}
        own = {
            "messages": turns_of(self.input, self.instructions),
            "max_completion_tokens": self.max_output_tokens,
            "tools": [{"function": tool.function} for tool in offered(self.tools).values()],
            "tool_choice": choice,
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

    ends_in_done = False

    def __init__(self, asked: Responses, chat: ChatReply) -> None:
        self.usage = chat.usage
        self._chat = chat
        self._items: list[_Item] = []
        self._numbers = count()
        self._tools = offered(asked.tools)
        self._thought = 0  # tokens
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
        return map(self._numbered, events)

    def first_chunks(self) -> Iterator[Json]:
        yield self._about("created", self._response)
        yield self._about("in_progress", self._response)

    def heartbeat(self) -> Json:
        """Codex waits for an event, and takes a comment for none."""
        return self._about("in_progress", self._response)

    def last_chunks(self) -> Iterator[Json]:
        yield self._about(self._status, self.whole())

    def failure(self, body: Json) -> Iterator[Json]:
        """Codex reads the first of these, and OpenAI's client raises at the second."""
        code = "server_error" if body["error"]["code"] >= 500 else "invalid_prompt"
        error = {"code": code, "message": body["error"]["message"]}
        yield self._about("failed", self._response | {"status": "failed", "error": error})
        yield self._numbered({"type": "error", "param": None} | error | body)

    def _about(self, kind: str, response: Json) -> Json:
        return self._numbered({"type": f"response.{kind}", "response": response})

    def _numbered(self, event: Json) -> Json:
        return event | {"sequence_number": next(self._numbers)}

    def whole(self) -> Json:
        usage = self.usage
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.written,
            "output_tokens_details": {"reasoning_tokens": self._thought},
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
        for part in self._chat.parts(0, event):
            if not items or items[-1].kind != _ITEMS[part.kind] or part.kind == "call":
                yield from items[-1].close("completed") if items else ()
                tool = self._tools[part.text] if part.kind == "call" else None
                items.append(_Item(part, len(items), tool))
                yield from items[-1].open()
            if part.kind != "call":
                yield from items[-1].add(part.text)
        if isinstance(event, Text) and items and items[-1].kind == "reasoning":
            self._thought += event.tokens
        if isinstance(event, End) and items:
            yield from items[-1].close(self._status)


class _Item:
    """This is one part of the output: thoughts, a message or a call."""

    def __init__(self, first: Part, index: int, tool: Offered | None) -> None:
        kind = self.kind = _ITEMS[first.kind]
        self._pieces: list[str] = []
        self._fields: Json = {"type": kind, "id": _new_id(kind), "status": "in_progress"}
        self._place: Json = {"item_id": self._fields["id"], "output_index": index}
        self._is_custom = bool(tool and tool.is_custom)
        self._key = "input" if self._is_custom else "arguments"
        if tool:
            kind = "custom_tool_call" if self._is_custom else kind
            self._fields |= {"type": kind, "call_id": new_call_id()} | tool.called
            self._stream = f"{kind}_{self._key}"
        else:
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            self._fields |= own
            self._place["content_index"] = 0
            self._stream = "output_text" if kind == "message" else "reasoning_text"

    def open(self) -> Iterator[Json]:
        empty: Json = {self._key: ""} if self._is_call else {"content": []}
        yield self._event("output_item.added", item=self._fields | empty)
        if not self._is_call:
            yield self._event("content_part.added", part=self._part())

    def add(self, text: str) -> Iterator[Json]:
        self._pieces.append(text)
        if not self._is_custom:
            yield self._event(f"{self._stream}.delta", delta=text, logprobs=[])

    def close(self, status: str) -> Iterator[Json]:
        self._fields["status"] = status
        if self._is_custom:
            written, self._pieces = self._text, []
            with suppress(ValueError):  # It may have been cut short.
                self._pieces = [json.loads(written)["input"]]
            yield self._event(f"{self._stream}.delta", delta=self._text)
        if self._is_call:
            whole = {self._key: self._text, "name": self._fields["name"]}
            yield self._event(f"{self._stream}.done", **whole)
        else:
            yield self._event(f"{self._stream}.done", text=self._text, logprobs=[])
            yield self._event("content_part.done", part=self._part())
        yield self._event("output_item.done", item=self.whole())

    def whole(self) -> Json:
        return self._fields | (
            {self._key: self._text} if self._is_call else {"content": [self._part()]}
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
