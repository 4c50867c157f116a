"""Shows the Responses protocol's kinds of tool to a model as functions."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from distill.templates.items import full_name
from distill.util.errors import BadValue

Json = dict[str, Any]

_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Offered(NamedTuple):
    function: Json
    called: Json  # These fields name it in a call.
    is_custom: bool


def offered(tools: Iterable[Any]) -> dict[str, Offered]:
    """Lists them by the name that the model sees. A provider's own are left out."""
    return {own.function["name"]: own for own in _offered(tools, "")}


def _offered(tools: Iterable[Any], namespace: str) -> Iterator[Offered]:
    for tool in tools:
        kind = tool.get("type") if isinstance(tool, dict) else None
        if kind and kind not in ("function", "custom", "namespace"):
            continue
        if not (kind and isinstance(name := tool.get("name"), str)):
            raise BadValue("a tool has no type or no name. Give both, beside each other.")
        if kind == "namespace":
            inner = tool.get("tools")
            yield from _offered(inner if isinstance(inner, list) else [], name)
            continue
        function = {key: tool.get(key) for key in ("description", "parameters", "strict")}
        if kind == "custom":
            function = {"description": _described(tool), "parameters": _ONE_TEXT}
        called = {"name": name} | ({"namespace": namespace} if namespace else {})
        yield Offered(function | {"name": full_name(namespace, name)}, called, kind == "custom")


def _described(tool: Json) -> str:
    form = tool.get("format")
    grammar = form.get("definition") if isinstance(form, dict) else None
    rules = f"\nIts input must follow this grammar:\n{grammar}" if grammar else ""
    return f"{tool.get('description') or ''}{rules}"
