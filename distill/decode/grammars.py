"""Writes JSON schemas in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache

from llguidance import LLMatcher

from distill.templates.messages import Schema
from distill.util.errors import BadValue

MOST_RULES = 1024

# One space is allowed between any two parts, so a model can't go on writing spaces.
_STYLE = {"whitespace_pattern": " "}
_COMBINING = ("allOf", "anyOf", "oneOf", "$ref")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
# llguidance's dates include the year 0 and every 29 February, which programs then can't parse.
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_REAL_DAY = f"^({_YEAR}-(0[13-9]|1|02-[01]|02-2[0-8])|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"


@dataclass(frozen=True)
class Grammar:
    lark: str
    written: tuple[int, ...] = ()  # The prompt ends in these tokens of the answer.


def json_grammar(schema: Schema, *, strict: bool = True) -> Grammar:
    return Grammar(f"start: {json_rule(schema, strict=strict)}")


def json_rule(schema: Schema, *, strict: bool = True, name: str = "the JSON schema") -> str:
    """A keyword that can't be enforced is refused if it is `strict`, and otherwise ignored."""
    require_few_rules(len({str(part["$ref"]) for part in _parts(schema) if "$ref" in part}), name)
    for looser in [schema] if strict else _ever_looser(schema):
        options = {"x-guidance": _STYLE | {"lenient": not strict}}
        if not (fault := _fault_of(rule := "%json " + json.dumps(_tightened(looser) | options))):
            return rule
    cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", first_line(fault))
    raise BadValue(f"{name} can't be enforced: {cause}. Take that out of it.")


@lru_cache(4096)  # An agent sends the same tools in every request.
def _fault_of(rule: str) -> str:
    return LLMatcher.validate_grammar(f"start: {rule}")


def _ever_looser(schema: Schema) -> Iterator[Schema]:
    """llguidance can ignore a keyword, but fails at a pattern or a reference that it can't use."""
    yield schema
    schema = deepcopy(schema)
    for part in _parts(schema):
        if "pattern" in part:
            alone = json.dumps({"type": "string", "pattern": part["pattern"]})
            if _fault_of(f"%json {alone}"):
                del part["pattern"]
    yield schema
    yield {"type": schema["type"]} if "type" in schema else {}
    yield {}


def require_few_rules(count: int, name: str) -> None:
    """llguidance recurses through a chain of rules, and would overflow the stack."""
    if count > MOST_RULES:
        raise BadValue(f"{name} has {count} rules, and {MOST_RULES} is the limit. Simplify it.")


def first_line(fault: str) -> str:
    return fault.strip().partition("\n")[0]


def _tightened(schema: Schema) -> Schema:
    schema = deepcopy(schema)
    parts = list(_parts(schema))
    _close_objects(parts)
    for part in parts:
        if part.get("format") in ("date", "date-time"):
            part.setdefault("pattern", _REAL_DAY)
    return schema


def _close_objects(parts: list[Schema]) -> None:
    """Objects that list their properties get no others unless they say so, as in llama.cpp."""
    objects = [part for part in parts if isinstance(part.get("properties"), dict)]
    merges = any("allOf" in part for part in parts)
    if not (merges or any(word in part for part in objects for word in _COMBINING)):
        for part in objects:
            required = part.get("required", [])
            if isinstance(required, list) and {*map(str, required)} <= part["properties"].keys():
                part.setdefault("additionalProperties", False)


def _parts(schema: object) -> Iterator[Schema]:
    if isinstance(schema, list):
        for part in schema:
            yield from _parts(part)
    elif isinstance(schema, dict):
        yield schema
        named = (schema[word] for word in _BY_NAME if isinstance(schema.get(word), dict))
        yield from _parts([*map(schema.get, _NESTED), *(list(group.values()) for group in named)])
