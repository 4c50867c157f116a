"""Finds the JSON schema that a chat completion asks for, which the stock class enforces badly."""

from typing import Any

from distill.decode.grammars import Schema


def format_schema(response_format: dict[str, Any] | None) -> Schema | None:
    if not response_format or response_format["type"] not in ("json_object", "json_schema"):
        return None
    return (response_format.get("json_schema") or response_format).get("schema", {"type": "object"})


def forced_tool_schema(given: dict[str, Any]) -> Schema | None:
    """`given` has the arguments of `create_chat_completion`."""
    functions = given["functions"] or [tool["function"] for tool in given["tools"] or ()]
    choice = given["function_call"] or given["tool_choice"]
    name = choice.get("function", choice).get("name") if isinstance(choice, dict) else None
    return next((f.get("parameters") for f in functions if f["name"] == name), None)
