"""A tool's arguments are written in JSON, in Gemma's notation, or each between tags.

They may come in any order. Where a notation can't hold a value to its schema, that is in JSON.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from distill.templates.lark import ID_PATTERN, MOST_MEMBERS, Lark, either, quoted
from distill.templates.messages import Schema
from distill.templates.parameters import Members, Parameters
from distill.templates.stream import Emit, Reading, Stream
from distill.util.errors import BadValue

JsonRule = Callable[[Schema], str]  # gives the rule for a part of the tool's schema

_DEEPEST = 4  # Objects that lie deeper are left to the rule for JSON, since they may recur.
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_KINDS = {
    "null": type(None),
    "boolean": bool,
    "integer": int,
    "number": (int, float),
    "string": str,
    "array": list,
    "object": dict,
}


class Encoding(ABC):
    @property
    def markers(self) -> str:
        """Gives a text that has any special tokens that it uses."""
        return ""

    @abstractmethod
    def rule(self, lark: Lark, tool: Parameters, in_json: JsonRule) -> str: ...

    @abstractmethod
    def read(self, stream: Stream, tool: Parameters, emit: Emit) -> Reading[None]:
        """Takes arguments that follow the rule, and emits them as JSON."""


@dataclass(frozen=True)
class JsonEncoding(Encoding):
    """With a `quote`, it is Gemma's: keys are bare, and strings lie between two such tokens."""

    quote: str = ""

    @property
    def markers(self) -> str:
        return self.quote

    def rule(self, lark: Lark, tool: Parameters, in_json: JsonRule) -> str:
        return self.values(lark, tool, in_json)(tool.root, 0)

    def values(
        self, lark: Lark, tool: Parameters, in_json: JsonRule
    ) -> Callable[[Schema, int], str]:
        """Gives what makes the rule of a part of the schema, which lies at some depth."""
        space = "" if self.quote else '" "?'
        comma = f'"," {space}'
        known: dict[tuple[str, int], str] = {}  # A definition may be referred to many times.

        def value(part: Schema, depth: int) -> str:
            if (key := (json.dumps(part), depth)) not in known:
                branches = tool.branches(part) if depth < _DEEPEST else []
                own = [native(branch, depth) for branch in branches]
                options = (rule or in_json(b) for rule, b in zip(own, branches, strict=True))
                known[key] = lark.rule(either(options)) if any(own) else in_json(part)
            return known[key]

        def native(branch: Schema, depth: int) -> str | None:
            if self.quote and (text := tool.text_of(branch)):
                return f"{lark.literal(self.quote)} {lark.text_until(self.quote, text)}"
            if branch.keys() == {"type", "items"} and isinstance(branch["items"], dict):
                item = value(branch["items"], depth + 1)
                return f'"[" ({item} ({comma} {item})*)? "]"' if branch["type"] == "array" else None
            if not ((members := tool.members(branch)) and self._can_name(members)):
                return None
            named = _listed(
                lark,
                members,
                "" if self.quote else '"',
                lambda part: f'":" {space} {value(part, depth + 1)}',
            )
            return f'"{{" {space} {lark.any_order(*named, comma)} {space} "}}"'

        return value

    def read(self, stream: Stream, tool: Parameters, emit: Emit) -> Reading[None]:
        if not self.quote:
            return (yield from _read_object(stream, emit))

        def converted(part: re.Match[str]) -> str:
            bare = part["key"] or part["text"]
            return part[0] if bare is None else quoted(bare)

        parts: list[str] = []
        yield from _read_object(stream, parts.append, self.quote)
        quote = re.escape(self.quote)
        pattern = rf'{quote}(?P<text>.*?){quote}|"(?:[^"\\]|\\.)*"|(?<=[{{,])(?P<key>[\w$.-]+)(?=:)'
        emit(re.sub(pattern, converted, "".join(parts), flags=re.DOTALL))

    def _can_name(self, members: Members) -> bool:
        names = "".join(members.named)
        is_plain = re.fullmatch(r"[\w$.-]*" if self.quote else r'[^"\\\x00-\x1f]*', names)
        return bool(is_plain) and len(members.named) <= MOST_MEMBERS


@dataclass(frozen=True)
class TaggedEncoding(Encoding):
    """An argument is `before`, its name, one of the next two, its value, and `closing`."""

    before: str
    before_text: str
    before_json: str
    closing: str

    @property
    def markers(self) -> str:
        return " ".join(vars(self).values())

    def rule(self, lark: Lark, tool: Parameters, in_json: JsonRule) -> str:
        as_json = JsonEncoding().values(lark, tool, in_json)

        def value(part: Schema) -> str:
            options = []
            for branch in tool.branches(part):
                if text := tool.text_of(branch):
                    options.append(
                        f"{lark.literal(self.before_text)} {lark.text_until(self.closing, text)}"
                    )
                    continue
                # Templates write these as Python does, and so their models do too.
                words = {"boolean": ["True", "False"], "null": ["None"]}.get(
                    str(branch.get("type")), []
                )
                own = either([as_json(branch, 1), *map(quoted, words)])
                options.append(
                    f"{lark.literal(self.before_json)} {own} {lark.literal(self.closing)}"
                )
            return lark.rule(either(options))

        required, optional, other = _listed(lark, self._members(tool), "", value)
        before = f"SPACE? {lark.literal(self.before)}"
        led = ([f"{before} {member}" for member in own] for own in (required, optional))
        return lark.any_order(next(led), next(led), other and f"{before} {other}", '""')

    def read(self, stream: Stream, tool: Parameters, emit: Emit) -> Reading[None]:
        members, values = self._members(tool), {}
        middles = [self.before_text, self.before_json]
        yield from stream.spaces()
        while (yield from stream.peek([self.before])):
            stream.take(len(self.before))
            letters: list[str] = []
            if not (yield from stream.until(middles, letters.append)):
                raise EOFError
            middle = stream.take(len((yield from stream.peek(middles)) or ""))
            text = yield from stream.text_until(self.closing)
            branches = tool.branches(members.named.get(name := "".join(letters), members.other))
            is_text = middle != self.before_json
            values[name] = text if is_text else _value_of(text, branches, tool)
            yield from stream.spaces()
        if stream.may_become([self.before]):
            raise EOFError
        emit(json.dumps(values, ensure_ascii=False))

    def _members(self, tool: Parameters) -> Members:
        whole = next(iter(tool.branches(tool.root)), {})
        if tool.is_strict and "properties" in whole and not tool.members(whole):
            raise BadValue(
                f"the schema of {tool.name} has rules beside its properties, which can't be "
                "enforced in this model's calls. Take them out, or leave out strict."
            )
        is_choice = len(tool.branches(tool.root)) > 1
        members = tool.members(tool.root if is_choice else whole, loosely=True)
        assert members
        return members


def _listed(
    lark: Lark, members: Members, quote: str, value: Callable[[Schema], str]
) -> tuple[list[str], list[str], str | None]:
    """Gives the rules of the required members, of the optional ones, and of any other."""
    required, optional = (
        [f"{quoted(quote + name + quote)} {value(part)}" for name, part in own.items()]
        for own in (members.required, members.optional)
    )
    if members.other is None:
        return required, optional, None
    taken = either(map(quoted, ["", *members.named]))
    name = lark.terminal(
        f"{quoted(quote)} (/{ID_PATTERN.replace(':', '')}/ & ~{taken}) {quoted(quote)}"
    )
    return required, optional, f"{name} {value(members.other)}"


def _value_of(text: str, branches: list[Schema], tool: Parameters) -> Any:
    """A text stands for itself, unless it is the JSON of another value that is allowed."""
    in_json = [branch for branch in branches if not tool.text_of(branch)]
    if any(text in branch.get("enum", ()) for branch in branches if branch not in in_json):
        return text
    with suppress(ValueError, RecursionError):
        value = json.loads(_PYTHON.get(text, text), parse_constant=int)
        for branch in in_json:
            kind = _KINDS.get(str(branch.get("type")))
            if isinstance(value, kind) if kind else value in branch.get("enum", [value]):  # type: ignore[arg-type]
                return value
        if in_json == branches:
            return value
    return text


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
