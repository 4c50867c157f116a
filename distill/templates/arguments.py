"""A tool's arguments are written in JSON, or in Qwen's XML, or in Gemma's own notation.

Where a notation can't hold a value to its schema, that value is written in JSON.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from distill.templates.lark import Lark, either, quoted
from distill.templates.messages import Schema
from distill.templates.stream import Emit, Reading, Stream
from distill.util.errors import BadValue

JsonRule = Callable[[Schema], str]  # gives the rule for a part of the tool's schema

_REMARKS = {
    "type",
    "title",
    "description",
    "default",
    "examples",
    "$schema",
    "$defs",
    "definitions",
}
_OBJECT = _REMARKS | {"properties", "required", "additionalProperties"}


class Encoding(ABC):
    markers = ""  # has any special tokens that it uses

    @abstractmethod
    def rule(self, lark: Lark, schema: Schema, in_json: JsonRule) -> str: ...

    @abstractmethod
    def read(self, stream: Stream, schema: Schema, emit: Emit) -> Reading[None]:
        """Takes arguments that follow the rule, and emits them as JSON."""


class JsonEncoding(Encoding):
    def rule(self, lark: Lark, schema: Schema, in_json: JsonRule) -> str:
        return in_json(schema)

    def read(self, stream: Stream, schema: Schema, emit: Emit) -> Reading[None]:
        return _read_object(stream, emit)


class XmlEncoding(Encoding):
    _CLOSING = "\n</parameter>\n"

    def rule(self, lark: Lark, schema: Schema, in_json: JsonRule) -> str:
        if others := sorted(schema.keys() - _OBJECT):
            raise BadValue(
                f"{others[0]} can't be enforced in this model's tool calls, beside the parameters' "
                "properties. Take it out, or move it into one of them."
            )
        parts = []
        for name, part, required in _properties(schema):
            if _is_text(part):
                value = lark.text_until(self._CLOSING)
            elif words := _words(part):
                value = either(quoted(word + self._CLOSING) for word in words)
            else:
                value = f"{in_json(part)} {quoted(self._CLOSING)}"
            parts.append(f"({quoted(self._opening(name))} {value}){'' if required else '?'}")
        return " ".join(parts) or '""'

    def read(self, stream: Stream, schema: Schema, emit: Emit) -> Reading[None]:
        values = {}
        for name, part, _ in _properties(schema):
            if opening := (yield from stream.peek([self._opening(name)])):
                stream.take(len(opening))
                value = yield from stream.text_until(self._CLOSING)
                values[name] = value if _is_text(part) or _words(part) else json.loads(value)
        if not (yield from stream.peek(["</"])):
            raise EOFError
        emit(json.dumps(values, ensure_ascii=False))

    def _opening(self, name: str) -> str:
        return f"<parameter={name}>\n"


class GemmaEncoding(Encoding):
    """It is JSON with bare keys, in alphabetical order, and with a special token for quotes."""

    markers = _QUOTE = '<|"|>'
    _PARTS = re.compile(
        r'<\|"\|>(?P<text>.*?)<\|"\|>|"(?:[^"\\]|\\.)*"|(?<=[{,])(?P<key>[\w$.-]+)(?=:)',
        re.DOTALL,
    )

    def rule(self, lark: Lark, schema: Schema, in_json: JsonRule) -> str:
        quote = lark.literal(self._QUOTE)
        if _is_text(schema):
            return f"{quote} {lark.text_until(self._QUOTE)}"
        if words := _words(schema):
            return either(lark.literal(self._QUOTE + word + self._QUOTE) for word in words)
        items = schema.get("items")
        if schema.get("type") == "array" and schema.keys() <= _REMARKS | {"items"} and items:
            item = lark.rule(self.rule(lark, _as_schema(items), in_json))
            return f'"[" ({item} ("," {item})*)? "]"'
        names = schema.get("properties")
        if not (names and schema.keys() <= _OBJECT and re.fullmatch(r"[\w$.-]+", "".join(names))):
            return in_json(schema)
        # Going from the last key back, these are what may follow a member, and what may come first.
        later = '""'
        first = '""'
        for name, part, required in sorted(_properties(schema), reverse=True):
            member = lark.rule(f"{quoted(name + ':')} {self.rule(lark, part, in_json)} {later}")
            later = lark.rule(f'"," {member}' + ("" if required else f" | {later}"))
            first = member if required else lark.rule(f"{member} | {first}")
        return f'"{{" {first} "}}"'

    def read(self, stream: Stream, schema: Schema, emit: Emit) -> Reading[None]:
        def converted(part: re.Match[str]) -> str:
            bare = part["key"] or part["text"]
            return part[0] if bare is None else quoted(bare)

        parts: list[str] = []
        yield from _read_object(stream, parts.append, self._QUOTE)
        emit(self._PARTS.sub(converted, "".join(parts)))


def _properties(schema: Schema) -> list[tuple[str, Schema, bool]]:
    required = schema.get("required", [])
    parts = schema.get("properties", {})
    names = dict.fromkeys([*parts, *required])
    return [(name, _as_schema(parts.get(name)), name in required) for name in names]


def _as_schema(part: Any) -> Schema:
    return part if isinstance(part, dict) else {}


def _is_text(schema: Schema) -> bool:
    return schema.get("type") == "string" and schema.keys() <= _REMARKS


def _words(schema: Schema) -> list[str]:
    words = schema.get("enum", []) if schema.keys() <= _REMARKS | {"enum"} else []
    return words if all(isinstance(word, str) for word in words) else []


def _read_object(stream: Stream, emit: Emit, quote: str = '"') -> Reading[None]:
    """Takes one object, whose strings are as in JSON or lie between two of another `quote`."""
    depth = 0
    while (yield from stream.until(["{", "}", quote, '"'], emit)):
        mark = yield from stream.peek(["{", "}", quote, '"'])
        assert mark
        emit(stream.take(len(mark)))
        if mark == '"':
            while (yield from stream.until(['"', "\\"], emit)) and stream.unread[0] != '"':
                emit((yield from stream.skip(2)))
            emit((yield from stream.skip(1)))
        elif mark == quote:
            emit((yield from stream.text_until(quote)) + quote)
        elif not (depth := depth + (1 if mark == "{" else -1)):
            return
    raise EOFError
