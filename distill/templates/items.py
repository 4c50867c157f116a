"""Turns the items of OpenAI's Responses protocol into a chat's turns."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from distill.templates.messages import Fields


class Text(Fields):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class Said(Fields):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Text]


class Call(Fields):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str


class FreeCall(Fields):
    """A custom tool takes one text, which a model writes as its only argument."""

    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    input: str

    @property
    def arguments(self) -> dict[str, str]:
        return {"input": self.input}


class Hosted(Fields):
    """A provider's own tool did this. It has nothing to show a model."""

    type: Literal[
        "web_search_call",
        "file_search_call",
        "tool_search_call",
        "tool_search_output",
        "code_interpreter_call",
        "image_generation_call",
        "mcp_list_tools",
    ]


class Result(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | list[Text]


class Thoughts(Fields):
    type: Literal["reasoning"]
    content: list[Text] = Field([])


Item = Said | Call | FreeCall | Result | Thoughts | Hosted


def full_name(namespace: str, name: str) -> str:
    """A model is shown one flat list of tools."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def turns_of(items: str | Sequence[Item], instructions: str = "") -> list[dict[str, Any]]:
    """Gives messages as the chat protocol writes them."""
    turns: list[dict[str, Any]] = []
    if instructions:
        turns.append({"role": "system", "content": instructions})
    for item in [Said(role="user", content=items)] if isinstance(items, str) else items:
        if isinstance(item, Hosted):
            continue
        if isinstance(item, Result):
            turns.append({"role": "tool", "tool_call_id": item.call_id})
            turns[-1]["content"] = _text(item.output)
            continue
        if isinstance(item, Said) and item.role != "assistant":
            turns.append({"role": item.role, "content": _text(item.content)})
            continue
        # Thoughts, text and calls that follow each other are one turn.
        if not turns or turns[-1]["role"] != "assistant":
            turns.append({"role": "assistant"})
        if isinstance(item, Call | FreeCall):
            function = {"name": full_name(item.namespace, item.name), "arguments": item.arguments}
            call = {"id": item.call_id, "function": function}
            turns[-1].setdefault("tool_calls", []).append(call)
        else:
            part = "content" if isinstance(item, Said) else "reasoning_content"
            turns[-1][part] = turns[-1].get(part, "") + _text(item.content)
    return turns


def _text(content: str | list[Text]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)
