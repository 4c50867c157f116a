"""Renders a conversation with tools, making up for whatever its template does not do."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from itertools import takewhile
from typing import Any

from distill.templates.deriving import ID_LENGTH, NAME, TEXT, TOOL, calling, derived_format
from distill.templates.formats import HERMES, CallFormat, unshown_format
from distill.templates.template import SYSTEM, Template
from distill.util.errors import BadValue, DistillError

Turn = dict[str, Any]

_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write this and then stop.{result}
{call}"""
_RESULT = " Its result will come in a <tool_response>."
_EXAMPLE = "the tool's name", {"an argument": "its value"}


class Prompter:
    """A model that knows of no tools is told a format. One with its own is never told another."""

    def __init__(self, template: Template) -> None:
        self._template = template

    @cached_property
    def format(self) -> CallFormat | None:
        """Gives None if the model has a format that we can't read."""
        source = self._template.source_with_tools
        if not self._knows_tools:
            return HERMES
        known, shown = unshown_format(source), derived_format(self._template)
        if known and shown:
            return replace(known, betweens=known.betweens or shown.betweens)
        describes = not self._shows_calls and "<tool_call>" in source and '"arguments' in source
        return known or shown or (HERMES if describes else None)

    @property
    def has_tools(self) -> bool:
        """Says whether the model was taught calls that we can read."""
        return self._knows_tools and bool(self.format)

    def require_format(self) -> CallFormat:
        if not self.format:
            raise BadValue(
                f"we can't read the format in which {self._template.model.name} calls tools. "
                "Leave the tools out, or serve it with another template as --chat-template-file."
            )
        return self.format

    def render(self, turns: list[Turn], tools: list[Turn], values: dict[str, Any]) -> str:
        with suppress(DistillError):
            return self._template.render(*self._adapted(turns, tools), **values)
        try:  # gpt-oss's template joins an enum's default to a text, whatever its type.
            return self._template.render(
                *self._adapted(turns, _with_text_defaults(tools)), **values
            )
        except DistillError as error:
            raise BadValue(error) from None

    def _adapted(self, turns: list[Turn], tools: list[Turn]) -> tuple[list[Turn], list[Turn]]:
        turns = [_completed(turn, turns) for turn in turns]
        if not tools and not any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns):
            return turns, []
        if not self._takes_any_id:
            turns = list(map(_with_short_ids, turns))
        if not self._shows_calls:
            turns = list(map(self._with_calls_as_text, turns))
        elif not self._shows_two_calls:
            turns = _one_call_a_turn(turns)
        if self._lists_tools:
            return turns, tools
        if not self._shows_calls:
            turns = _with_results_as_text(turns)
        if tools:
            text = _INSTRUCTIONS.format(
                tools="\n".join(json.dumps(t["function"], ensure_ascii=False) for t in tools),
                result=_RESULT * (not self._shows_calls),
                call=self.require_format().write([_EXAMPLE]),
            )
            system = [turns.pop(0)["content"]] if turns and turns[0]["role"] in SYSTEM else []
            turns.insert(0, {"role": "system", "content": "\n\n".join([*system, text])})
        return turns, []

    @cached_property
    def _knows_tools(self) -> bool:
        fails = "tool_calls" in self._template.source_with_tools and not self._probe(1)
        return self._lists_tools or self._shows_calls or fails

    @cached_property
    def _lists_tools(self) -> bool:
        return NAME in self._probe(0)

    @cached_property
    def _shows_calls(self) -> bool:
        return f"{TEXT}0" in self._probe(1)

    @cached_property
    def _shows_two_calls(self) -> bool:
        return f"{TEXT}1" in self._probe(2)

    @cached_property
    def _takes_any_id(self) -> bool:
        return bool(self._probe(1, ID_LENGTH + 1)) or not self._shows_calls

    def _probe(self, count: int, id_length: int = ID_LENGTH) -> str:
        """Renders so many calls of one tool, with their results."""
        turns = calling(*({"qza": f"{TEXT}{n}"} for n in range(count)), id_length=id_length)
        calls = turns[-1].get("tool_calls", [])
        turns += ({"role": "tool", "content": "x", "tool_call_id": call["id"]} for call in calls)
        with suppress(DistillError):
            return self._template.render([_completed(turn, turns) for turn in turns], [TOOL])
        return ""

    def _with_calls_as_text(self, turn: Turn) -> Turn:
        if not (calls := turn.get("tool_calls")):
            return turn
        functions = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
        text = self.require_format().write(functions)
        return {"role": turn["role"], "content": "\n".join(filter(None, [turn["content"], text]))}


def _with_text_defaults(part: Any) -> Any:
    if isinstance(part, list):
        return list(map(_with_text_defaults, part))
    if not isinstance(part, dict):
        return part
    is_other = "enum" in part and not isinstance(part.get("default", ""), str)
    default = {"default": json.dumps(part["default"])} if is_other else {}
    return {key: _with_text_defaults(value) for key, value in part.items()} | default


def _completed(turn: Turn, turns: list[Turn]) -> Turn:
    """Adds what some templates read, and clients do not send."""
    if turn["role"] == "tool":
        calls = (call for other in turns for call in other.get("tool_calls", ()))
        names = (c["function"]["name"] for c in calls if c["id"] == turn.get("tool_call_id"))
        return {"name": next(names, "")} | turn
    if turn.get("reasoning_content") and not turn["content"]:
        return {"thinking": turn["reasoning_content"]} | turn
    return turn


def _with_short_ids(turn: Turn) -> Turn:
    def short(given: object) -> str:
        fits = isinstance(given, str) and len(given) == ID_LENGTH and given.isalnum()
        return str(given) if fits else sha256(str(given).encode()).hexdigest()[:ID_LENGTH]

    if calls := turn.get("tool_calls"):
        return turn | {"tool_calls": [call | {"id": short(call["id"])} for call in calls]}
    if turn["role"] == "tool":
        return turn | {"tool_call_id": short(turn.get("tool_call_id"))}
    return turn


def _one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Each call is followed by its own result."""
    waiting = list(turns)
    split = []
    while waiting:
        turn = waiting.pop(0)
        results = list(takewhile(lambda later: later["role"] == "tool", waiting))
        if len(calls := turn.get("tool_calls", [])) < 2:
            split.append(turn)
            continue
        del waiting[: len(results)]
        for call in calls:
            split.append(turn | {"tool_calls": [call]})
            turn = {"role": "assistant", "content": ""}
            if own := next((r for r in results if r.get("tool_call_id") == call["id"]), None):
                results.remove(own)
                split.append(own)
        split += results
    return split


def _with_results_as_text(turns: list[Turn]) -> list[Turn]:
    """Results that come together make one turn of the user's, since turns may have to alternate."""
    merged: list[Turn] = []
    follows_result = False
    for turn in turns:
        if turn["role"] != "tool":
            merged.append(turn)
        else:
            earlier = [merged.pop()["content"]] if follows_result else []
            text = f"<tool_response>\n{turn['content']}\n</tool_response>"
            merged.append({"role": "user", "content": "\n".join([*earlier, text])})
        follows_result = turn["role"] == "tool"
    return merged
