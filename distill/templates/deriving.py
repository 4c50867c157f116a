"""Derives a model's format for tool calls from the calls that its chat template writes."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from distill.templates.arguments import JsonEncoding, TaggedEncoding
from distill.templates.formats import MARKER, USUAL_THINKING, CallFormat, thinking_format
from distill.templates.lark import ANY_ID
from distill.templates.messages import Function
from distill.templates.parameters import Parameters
from distill.templates.stream import Stream
from distill.templates.template import Template
from distill.util.errors import DistillError
from distill.util.tokens import shared_prefix

ID_LENGTH = 9  # Mistral's templates take no other.
NAME, TEXT = "qzname", "qztext"

_ASKED, _SAID, _MORE, _NUMBER = "qzasked", "qzsaid", "qzmore", 70707
_KEYS = {"qza": "string", "qzb": "string", "qzc": "integer", "qzd": "boolean", "qze": "array"}
_TYPED = {key: {"type": kind, "description": "x"} for key, kind in _KEYS.items()}
_FUNCTION = {
    "name": NAME,
    "description": "x",
    "parameters": {"type": "object", "properties": _TYPED},
}
TOOL = {"type": "function", "function": _FUNCTION}
_HARD = {"qza": 'a "b"\n\\c', "qzc": 7, "qzd": True, "qze": [{"qzf": "g"}]}
# llama.cpp ends an answer at each of these, where a vocabulary has it.
_AFTER_CALLS = ("<|call|>", "<|calls|>", "<|eom_id|>", "<|tool_response>")
# Mistral's models leave out the ids that their templates write.
_OPTIONAL_ID = re.compile(rf', "id": "{ANY_ID}"|\[CALL_ID\]{ANY_ID}')


def calling(*arguments: dict[str, Any], id_length: int = ID_LENGTH) -> list[dict[str, Any]]:
    """Gives a user's turn, and an answer that calls `TOOL` with each of these arguments."""
    calls = [
        {"id": str(n) * id_length, "type": "function", "function": {"name": NAME, "arguments": own}}
        for n, own in enumerate(arguments, 1)
    ]
    answer = {"role": "assistant", "content": "", "tool_calls": calls}
    return [{"role": "user", "content": _ASKED}, *[answer] * bool(calls)]


def derived_format(template: Template) -> CallFormat | None:
    """Gives None unless the format reads back what the template writes."""
    with suppress(DistillError, ValueError):
        answers = _Answers(template)
        form = _format_of(answers)
        calls = [_HARD, {}][: 1 + bool(form.betweens)]
        if _read(form, answers.with_calls(*calls).replace(ANY_ID, "0")) == calls:
            kinds = ("starts", "middles", "betweens", "ends")
            return replace(form, **{kind: _with_short(getattr(form, kind)) for kind in kinds})  # type: ignore[arg-type]
    return None


class _Answers:
    """Gives what the template writes for an answer, as the model would have written it."""

    def __init__(self, template: Template) -> None:
        self._template = template
        thinking = thinking_format(template.source_with_tools) or USUAL_THINKING
        marks = filter(None, [thinking.opening, thinking.closing, *thinking.leads])
        self._idle = rf"(?:\s|{'|'.join(map(re.escape, marks))})*"
        self._opening = re.sub(self._idle + "$", "", self._rendered(calling(), prompts=True))
        plain = self._turn([*calling(), {"role": "assistant", "content": _SAID}])
        if not plain.startswith(_SAID):
            raise ValueError("its text has marks of its own, which a grammar would rule out")
        closing = plain.removeprefix(_SAID).strip()
        model = template.model
        ends = (model.text([token]) for token in model.end_tokens)
        first = MARKER.match(closing)
        self._ends = list(filter(None, [first[0] if first else closing, *ends, *_AFTER_CALLS]))

    def with_calls(self, *arguments: dict[str, Any]) -> str:
        text = self._turn(calling(*arguments))
        for end in self._ends:
            text = text.partition(end)[0]
        return re.sub(rf"([12])\1{{{ID_LENGTH - 1}}}", ANY_ID, text).rstrip()

    def _turn(self, turns: list[dict[str, Any]]) -> str:
        text = self._rendered(turns, prompts=False)
        if not text.startswith(self._opening):
            raise ValueError("an answer does not follow its prompt")
        return re.sub("^" + self._idle, "", text[len(self._opening) :])

    def _rendered(self, turns: list[dict[str, Any]], *, prompts: bool) -> str:
        text = self._template.render(turns, [TOOL], add_generation_prompt=prompts)
        return text.partition(_ASKED)[2]


def _format_of(answers: _Answers) -> CallFormat:
    one = {"qza": TEXT}
    start, middle, arguments, end = _parts(
        rf'(.*?){NAME}(.*?)(\{{"qza": ?"{TEXT}"\}}|\{{qza:\S+?{TEXT}\S+?\}}|qza.*{TEXT})(.*)',
        answers.with_calls(one),
    )
    if arguments.startswith("{"):
        quote = "" if arguments[1] == '"' else arguments[len("{qza:") : arguments.index(TEXT)]
        form = CallFormat((start,), (middle,), (), (end.lstrip(),), JsonEncoding(quote))
    else:
        tags = _tags_of(answers)
        middle = middle.removesuffix(tags.before).rstrip("\n")
        end, arguments = end.removeprefix(tags.closing).lstrip(), arguments + tags.closing
        form = CallFormat((start,), (middle,), (), (end,), tags)
    with suppress(DistillError, ValueError):  # Some templates take only one call.
        shown = re.escape(arguments)
        between, later = _parts(
            rf".*?{shown}(.*?){NAME}(.*?)\W*qza.*", answers.with_calls(one, one)
        )
        if re.findall(r"\d", later) != re.findall(r"\d", middle):  # It numbers its calls.
            middle = re.sub(r"\d+", ANY_ID, middle)
        form = replace(form, middles=(middle,), betweens=(between.lstrip(),))
    return form


def _tags_of(answers: _Answers) -> TaggedEncoding:
    before_text, between, after = _parts(
        rf".*qza(.+){TEXT}(.+)qzb.+{_MORE}(.+)", answers.with_calls({"qza": TEXT, "qzb": _MORE})
    )
    (before_json,) = _parts(rf".*qzc(.+){_NUMBER}.*", answers.with_calls({"qzc": _NUMBER}))
    (closing,) = _parts("(.+>).*", between[: shared_prefix([between, after])])
    return TaggedEncoding(between.removeprefix(closing).lstrip(), before_text, before_json, closing)


def _parts(pattern: str, text: str) -> tuple[str, ...]:
    if not (found := re.fullmatch(pattern, text, re.DOTALL)):
        raise ValueError("it is in no format that we read")
    return found.groups()


def _read(form: CallFormat, text: str) -> list[Any]:
    stream = Stream(text)
    stream.has_ended = True
    calls: list[list[str]] = []
    tools = {NAME: Parameters(Function.model_validate(_FUNCTION))}
    reading = form.read(
        stream,
        tools,
        lambda kind, own: calls.append([]) if kind == "call" else calls[-1].append(own),
    )
    try:
        next(reading)
    except StopIteration as done:
        return [json.loads("".join(call)) for call in calls if done.value]
    return []


def _with_short(texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*(_OPTIONAL_ID.sub("", text) for text in texts), *texts]))
