"""Rewrites the turns and tools of other protocols as OpenAI's chat protocol has them."""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any

from pydantic import TypeAdapter

from distill.data.reading.values import Unreadable, decoded, fields_of, is_objects, text_of
from distill.templates.items import Item, turns_of
from distill.templates.prompting import Turn

_CALL = "function_call"  # ShareGPT gives a call a turn of its own.
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "ai", "model"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("function_response", "tool_response"), "tool"),
    "tool_call": _CALL,
}
# Templates read these. A log's ids and times would only make equal prompts differ.
_KEPT = ("name", "tool_call_id", "reasoning_content", "reasoning", "thinking")
_ITEMS = TypeAdapter(list[Item])
_PICTURE = "input_image"


def chat_turns(given: list[Any]) -> list[Turn]:
    turns: list[Turn] = []
    for turn in map(fields_of, given):
        role = (turn.get("role") or turn["from"]).strip().lower()
        role = _ROLES.get(role, role)
        if role != _CALL:
            turns += _turns(role, turn)
            continue
        if not turns or turns[-1]["role"] != "assistant":
            turns.append({"role": "assistant", "content": ""})
        calls = decoded(turn.get("content", turn.get("value")))
        turns[-1].setdefault("tool_calls", []).extend(map(_legacy_call, _listed(calls)))
    _number_calls(turns)
    return turns


def response_turns(items: str | list[Any], instructions: str) -> list[Turn]:
    if isinstance(items, str):
        return turns_of(items, instructions)
    if any(item.get("role") == "tool" or item.get("tool_calls") for item in items):
        return turns_of([], instructions) + chat_turns(items)  # Some call a chat their input.
    return turns_of(_ITEMS.validate_python(list(map(_without_pictures, items))), instructions)


def chat_tools(given: Any) -> list[Turn]:
    """A provider's own tools, such as web search, have no definition to show a model."""
    if isinstance(tools := decoded(given), str) and tools.lstrip().startswith(("[", "{")):
        raise Unreadable("its tools are not valid JSON")
    functions = []
    for tool in map(decoded, _listed(tools)):
        if isinstance(tool, dict) and "input_schema" in tool:
            functions.append(tool | {"parameters": tool["input_schema"]})
        elif isinstance(tool, dict) and (tool.get("type") or "function") == "function":
            functions.append(tool.get("function") or tool)
    return [{"function": f | {"parameters": decoded(f.get("parameters"))}} for f in functions]


def _turns(role: str, turn: Turn) -> Iterator[Turn]:
    """Anthropic's protocol has calls, results and thoughts as blocks of a turn's content."""
    content = turn.get("content", turn.get("value", turn.get("text", "")))
    own: Turn = {key: turn[key] for key in _KEPT if isinstance(turn.get(key), str)}
    if role == "tool":
        if "from" in turn and str(content).startswith("<tool_response>"):
            role = "user"  # Hermes' data has it as the model reads it.
        yield {"role": role, "content": _result(content)} | own
        return
    calls = list(map(_call, _listed(decoded(turn.get("tool_calls")))))
    calls += map(_legacy_call, _listed(decoded(turn.get(_CALL))))
    parts = []
    blocks: list[Any] = content if isinstance(content, list) else [content]
    for block in blocks:
        if (kind := _kind(block)) == "tool_use":
            calls.append(_call(block))
        elif kind == "thinking":
            own["reasoning_content"] = own.get("reasoning_content", "") + text_of(block["thinking"])
        elif kind == "tool_result":
            result = _result(block.get("content") or "")
            yield {"role": "tool", "content": result, "tool_call_id": block["tool_use_id"]}
        else:
            parts.append(block)
    # A call of an unknown kind is left to fail validation, since it must not become a blank turn.
    unknown = [part for part in parts if "tool" in _kind(part).lower()]
    text = unknown or text_of(parts)
    if text or "tool_result" not in map(_kind, blocks):
        yield {"role": role, "content": text, "tool_calls": calls} | own


def _kind(block: Any) -> str:
    return str(block.get("type") or next(iter(block), "")) if isinstance(block, dict) else ""


def _result(content: Any) -> str:
    """A tool may return any JSON."""
    if isinstance(content, str):
        return content
    if is_objects(content) and all(part.get("type") in ("text", "image") for part in content):
        return text_of(content)
    return json.dumps(content, ensure_ascii=False, default=str)


def _call(call: Any) -> Turn:
    """A call that can't be read is left to fail validation, which spares those of the answer."""
    if not isinstance(call, dict):
        return {"id": "", "function": call}
    if call.get("function"):
        return {"id": ""} | call
    names = ("arguments", "input", "args", "parameters")
    arguments = next((call[name] for name in names if call.get(name) is not None), None)
    return {"id": call.get("id"), "function": {"name": call.get("name"), "arguments": arguments}}


def _legacy_call(call: Any) -> Turn:
    return {"function": _call(call)["function"]}


def _number_calls(turns: list[Turn]) -> None:
    """Older protocols have no ids: a result answers the first call that still has none."""
    numbers = count()
    waiting: list[str] = []
    for turn in turns:
        if turn["role"] == "tool":
            if waiting:
                turn.setdefault("tool_call_id", waiting.pop(0))
            continue
        waiting = []
        for call in turn.get("tool_calls", ()):
            if "id" not in call:
                call["id"] = f"call_{next(numbers)}"
                waiting.append(call["id"])


def _without_pictures(item: Turn) -> Turn:
    return item | {
        key: [part for part in item[key] if part.get("type") != _PICTURE]
        for key in ("content", "output")
        if is_objects(item.get(key))
    }


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
