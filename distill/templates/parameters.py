"""Takes a tool's schema apart, as far as a model's own notation for arguments needs that."""

import json
import re
from contextlib import suppress
from functools import lru_cache, reduce
from typing import Any, NamedTuple

from llguidance import LLMatcher

from distill.templates.lark import either, quoted
from distill.templates.messages import Function, Schema

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_REMARKS = {"title", "description", "default", "examples", "deprecated", "$schema", "$id"}
_COMBINING = {"allOf", "anyOf", "oneOf", "not", "if", "$ref"}
_ON_OBJECTS = {"patternProperties", "propertyNames", "minProperties", "maxProperties"}
_ON_OBJECTS |= {"dependencies", "dependentRequired", "dependentSchemas", "enum", "const"}
_DEEPEST = 8  # references


class Members(NamedTuple):
    required: dict[str, Schema]
    optional: dict[str, Schema]
    other: Schema | None  # It is for any further name, if there may be such.

    @property
    def named(self) -> dict[str, Schema]:
        return self.required | self.optional


class Parameters:
    def __init__(self, tool: Function) -> None:
        self.name = tool.name
        self.is_strict = bool(tool.strict)
        self.root: Schema = {"type": "object"} | (tool.parameters or {"properties": {}})

    def branches(self, part: Any, depth: int = 0) -> list[Schema]:
        """Splits a schema into those of one type each, of which a value must meet any."""
        part = (
            {k: v for k, v in part.items() if k not in _REMARKS} if isinstance(part, dict) else {}
        )
        if depth < _DEEPEST:
            if part.pop("nullable", False) is True:
                return [*self.branches(part, depth + 1), {"type": "null"}]
            if target := self._target(part.get("$ref")):
                return self.branches(target | _without(part, "$ref"), depth + 1)
            for word in ("anyOf", "oneOf", "allOf"):
                options, rest = part.get(word), _without(part, word)
                is_choice = isinstance(options, list) and (word != "allOf" or len(options) == 1)
                if is_choice and rest.keys() <= {"type"}:
                    own = (rest | option for option in options or () if isinstance(option, dict))
                    # A reference may lead back here, so each choice counts as several.
                    return [one for option in own for one in self.branches(option, depth + 3)]
        if isinstance(values := [part["const"]] if "const" in part else part.get("enum"), list):
            words, others = (
                [v for v in values if isinstance(v, str) is own] for own in (True, False)
            )
            return [{"type": "string", "enum": words}] * bool(words) + [{"enum": others}] * bool(
                others
            )
        types = part.get("type") or (["object"] if "properties" in part else _TYPES)
        return [
            part | {"type": own} for own in (types if isinstance(types, list | tuple) else [types])
        ]

    def text_of(self, branch: Schema) -> str | None:
        """Gives the terminal of a string that can be written without quotes and escapes."""
        if branch.get("type") != "string":
            return None
        if words := branch.get("enum"):
            return either(map(quoted, words))
        pattern = _terminal_of(str(branch["pattern"])) if "pattern" in branch else "TEXT"
        if self.is_strict and (not pattern or branch.keys() & {"format", *_COMBINING}):
            return None
        bounds = [branch.get("minLength", 0), branch.get("maxLength", "")]
        is_bounded = bounds != [0, ""] and all(type(n) is int or n == "" for n in bounds)
        limits = [pattern or "TEXT", *["/(?s:.{{{},{}}})/".format(*bounds)] * is_bounded]
        return " & ".join(limits)

    def members(self, branch: Schema, *, loosely: bool = False) -> Members | None:
        """Gives None for all but a plain object, unless its other rules are to be ignored."""
        ruled = branch.keys() & (_COMBINING | _ON_OBJECTS)
        if not loosely and (ruled or branch.get("type") != "object" or "properties" not in branch):
            return None
        parts = dict(_dict(branch.get("properties")))
        for word in ("allOf", "anyOf", "oneOf"):
            for option in _list(branch.get(word)):
                for own in self.branches(option):
                    parts = _dict(own.get("properties")) | parts
        required = [name for name in _list(branch.get("required")) if isinstance(name, str)]
        other = branch.get("additionalProperties", not parts and "properties" not in branch)
        return Members(
            {name: _dict(parts.get(name)) for name in required},
            {
                n: _dict(part)
                for n, part in parts.items()
                if n not in required and part is not False
            },
            None if other is False else _dict(other),
        )

    def standalone(self, part: Schema) -> Schema:
        """Gives a part a copy of the whole, if its references need that."""
        if '"$ref"' not in json.dumps(part):
            return part
        whole = part | {"$defs": {"whole": _without(self.root, "$id")}}
        return json.loads(json.dumps(whole).replace('"$ref": "#', '"$ref": "#/$defs/whole'))

    def _target(self, reference: object) -> Schema | None:
        if isinstance(reference, str) and reference.startswith("#/"):
            with suppress(KeyError):
                keys = (key.replace("~1", "/") for key in reference.split("/")[1:])
                return _dict(reduce(lambda part, key: _dict(part)[key], keys, self.root))
        return None


@lru_cache(1024)
def _terminal_of(pattern: str) -> str | None:
    """A schema's pattern may match anywhere, unless it is anchored."""
    start = "" if pattern.startswith("^") else "(?s:.*)"
    end = "" if pattern.endswith("$") else "(?s:.*)"
    inner = re.sub(
        r"\\.|/", lambda m: m[0].rjust(2, "\\"), pattern.removeprefix("^").removesuffix("$")
    )
    terminal = f"/{start}(?:{inner}){end}/"
    return None if LLMatcher.validate_grammar(f"start: {terminal}") else terminal


def _without(part: Schema, word: str) -> Schema:
    return {key: value for key, value in part.items() if key != word}


def _dict(part: Any) -> Schema:
    return part if isinstance(part, dict) else {}


def _list(part: Any) -> list[Any]:
    return part if isinstance(part, list) else []
