"""Renders a conversation with tools, making up for whatever its template does not do."""

import json
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from itertools import takewhile
from typing import Any

from distill.templates.formats import HERMES, CallFormat, call_format
from distill.templates.lark import quoted
from distill.templates.template import PROBE_TOOL, SYSTEM, Template
from distill.util.errors import BadValue, DistillError

Turn = dict[str, Any]

ID_LENGTH = 9  # Mistral's templates take no other.

_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write this and then stop. Its result will come in a <tool_response>.
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>"""


class Prompter:
    """Where we can't parse a template's calls, the model is told our own format instead."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._known = call_format(template.source_with_tools)

    @cached_property
    def has_tools(self) -> bool:
        return bool(self._known) and "probe" in self._probe(0)

    @property
    def format(self) -> CallFormat:
        return self._known if self._known and self.has_tools else HERMES

    def render(self, turns: list[Turn], tools: list[Turn], values: dict[str, Any]) -> str:
        try:
            return self._template.render(*self._adapted(turns, tools), **values)
        except DistillError as error:
            raise BadValue(error) from None

    def _adapted(self, turns: list[Turn], tools: list[Turn]) -> tuple[list[Turn], list[Turn]]:
        turns = [_completed(turn, turns) for turn in turns]
        if not tools and not any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns):
            return turns, []
        if self.format.short_ids:
            turns = list(map(_with_short_ids, turns))
        if not self._shows_calls:
            turns = list(map(self._with_calls_as_text, turns))
        elif "argument1" not in self._probe_of_two:
            turns = _one_call_a_turn(turns)
        if self.has_tools:
            return turns, tools
        turns = _with_results_as_text(turns)
        if tools:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            system = [turns.pop(0)["content"]] if turns and turns[0]["role"] in SYSTEM else []
            text = "\n\n".join([*system, _INSTRUCTIONS.format(tools=listed)])
            turns.insert(0, {"role": "system", "content": text})
        return turns, []

    @cached_property
    def _shows_calls(self) -> bool:
        return self.has_tools and "argument0" in self._probe(1)

    @cached_property
    def _probe_of_two(self) -> str:
        return self._probe(2)

    def _probe(self, count: int) -> str:
        """Renders so many calls of one tool, with their results."""
        calls = [
            {"id": str(n) * ID_LENGTH, "type": "function"}
            | {"function": {"name": "probe", "arguments": {"x": f"argument{n}"}}}
            for n in range(count)
        ]
        turns: list[Turn] = [{"role": "user", "content": "Hello"}]
        if calls:
            turns.append({"role": "assistant", "content": "", "tool_calls": calls})
            turns += ({"role": "tool", "content": "x", "tool_call_id": c["id"]} for c in calls)
        with suppress(DistillError):
            return self._template.render(turns, [PROBE_TOOL])
        return ""

    def _with_calls_as_text(self, turn: Turn) -> Turn:
        if not (calls := turn.get("tool_calls")):
            return turn
        form = self.format
        functions = (call["function"] for call in calls)
        written = (form.heads_of(f["name"])[0] + _as_json(f["arguments"]) for f in functions)
        text = (form.tail + (form.between or "")).join(written)
        text = form.markers[0] + form.start + text + form.tail + form.end
        return {"role": turn["role"], "content": "\n".join(filter(None, [turn["content"], text]))}


def _as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else quoted(arguments)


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
