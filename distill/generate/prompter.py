"""Makes the teacher's own conversations. It finishes the user's turns, so those are learnt too."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from random import Random
from typing import Any

from distill.formats.samples import Role
from distill.generate.conversation import Parts, Write
from distill.generate.seeds import SEEDS, Filler, lists_with
from distill.templates.deriving import ID_LENGTH
from distill.templates.formats import thinking_format
from distill.templates.prompting import Prompter
from distill.templates.template import Messages, Template
from distill.util.errors import DistillError

TEMPERATURE = 0.7

_LONGEST_ANSWER = 2048
_LONGEST_THOUGHT = 6144  # with its answer
_DOCUMENT = Write(Role.ASKED, 1.0, 352, 352)
_FOLLOW_UPS = {0: 35, 1: 35, 2: 18, 3: 8, 8: 4}  # So many, with this weight.
_GENERAL = 0.3  # of follow-ups suit any kind of task
_WITH_SYSTEM = 0.1  # of conversations
_WITH_TOOLS = 0.1
_TRIES = 20
_LOOPING = 80  # tokens
_GAP = re.compile(r"<(sentence|question|passage|article|code)>")
_SLOT = "DRAFTSMITHTURN"


class SelfPrompter:
    def __init__(
        self,
        template: Template,
        *,
        for_a_draft: bool = True,
        request: str = "",
        brief: int | None = None,
    ) -> None:
        """A `request` ends each of the user's turns. Plain chats and texts stop at `brief`."""
        self._request = request and f"\n\n{request}"
        self._template = template
        # Most of a base model's greedy text is loops, so its draft must learn to follow them.
        self._looping = _LOOPING if for_a_draft and not template.source else 0
        self._prompter = Prompter(template)
        self._around = template.around_user_turn()
        self._between = template.between_turns()
        self.opening = len(template.encode_start(self._around[0]))  # tokens
        thinks = bool(thinking_format(template.source)) and template.thinks is not False
        self._most = _LONGEST_THOUGHT if thinks else _LONGEST_ANSWER
        # A brief thought would never come to its answer.
        self.longest_answer = self._most if thinks or not brief else min(brief, self._most)
        self._document = replace(_DOCUMENT, most=brief) if brief else _DOCUMENT
        texts = [template.model.text([token]) for token in range(template.model.vocab_size)]
        self._lists = lists_with(texts)

        def ending(pattern: str) -> frozenset[int]:
            return frozenset(i for i, text in enumerate(texts) if re.search(pattern, text))

        self.sentence_ends = sentence_end = ending(r"[.?!。？！؟।][\"')]?\s*$|\n")  # noqa: RUF001
        self._gaps = {
            "sentence": Write(Role.ASKED, 0.9, 64, 5, sentence_end),
            "question": Write(Role.ASKED, 0.9, 48, 3, ending(r"[.?]\s*$|\n")),
            "passage": Write(Role.ASKED, 0.8, 160, 90, sentence_end),
            "article": Write(Role.ASKED, 0.8, 400, 300, sentence_end),
            "code": Write(Role.ASKED, 0.7, 200, 1, ending("```")),
        }

    def answer(self, temperature: float = TEMPERATURE, expects: str = "") -> Write:
        return Write(
            Role.ANSWER, temperature, self._most, 1, expects=expects, looping=self._looping
        )

    def conversation(self, rng: Random, room: int) -> Parts:
        """Its first answer starts within `room` tokens, if any task allows that."""
        for _ in range(_TRIES):
            fill = Filler(self._lists, rng)
            temperature = any_temperature(rng)
            uses_tools = self._prompter.has_tools and rng.random() < _WITH_TOOLS
            parts = self._with_tools(fill, temperature) if uses_tools else []
            if _prompt_length(parts := parts or self._chat(fill, temperature)) <= room:
                break
        return parts

    def document(self, rng: Random) -> Parts:
        """The teacher continues an opening as plain text, outside its chat template."""
        opening = Filler(self._lists, rng).pick(self._lists["document"])
        return [self._template.encode_start(opening), self._document]

    def _chat(self, fill: Filler, temperature: float) -> Parts:
        rng = fill.rng
        kinds = list(SEEDS["kinds"].values())
        (kind,) = rng.choices(kinds, [kind["weight"] for kind in kinds])
        before, after = self._around
        if self._between is not None and rng.random() < _WITH_SYSTEM:
            system = [{"role": "system", "content": fill.pick(self._lists["system"])}]
            before, after = self._around_turn(system, []) or self._around
        answer = replace(self.answer(temperature), most=self.longest_answer)
        parts = [*self._turn(before, fill.pick(kind["tasks"]), after, first=True), answer]
        (count,) = rng.choices(list(_FOLLOW_UPS), list(_FOLLOW_UPS.values()))
        own = rng.sample(kind["follow_ups"], len(kind["follow_ups"]))
        for _ in range(count if self._between is not None else 0):
            seeds = [own.pop()] if own and rng.random() > _GENERAL else self._lists["follow_up"]
            parts += [*self._turn(self._between or "", fill.pick(seeds), after), answer]
        return parts

    def _with_tools(self, fill: Filler, temperature: float) -> Parts:
        """A tool's result is given only if the teacher has called that tool."""
        rng = fill.rng
        names = rng.sample(list(SEEDS["tools"]), rng.randint(1, 4))
        tools = list(map(_declared, names))
        if not (around := self._around_turn([], tools)):
            return []
        markers = "|".join(map(re.escape, self._prompter.require_format().markers))
        parts: Parts = []
        for name in rng.sample(names, 1 if self._between is None else min(len(names), 2)):
            tool = SEEDS["tools"][name]
            lead = self._between or "" if parts else around[0]
            parts += self._turn(lead, fill.pick(tool["asks"]), around[1], first=not parts)
            parts.append(self.answer(temperature, rf"(?s)({markers}).{{0,24}}{name}"))
            if not (result := self._after_call(name, fill.pick(tool["results"]), tools)):
                break
            parts += [result, self.answer(temperature)]
        return parts

    def _around_turn(self, before: Messages, tools: list[Any]) -> tuple[str, str] | None:
        with suppress(DistillError, ValueError):
            text = self._prompter.render([*before, {"role": "user", "content": _SLOT}], tools, {})
            opening, closing = text.split(_SLOT)
            return opening, closing
        return None

    def _after_call(self, name: str, result: str, tools: list[Any]) -> list[int]:
        """Gives the tokens from the end token of a call to the start of the next answer."""
        arguments = {next(iter(SEEDS["tools"][name]["parameters"])): _SLOT}
        call = {"id": "0" * ID_LENGTH, "type": "function"}
        function = {"function": {"name": name, "arguments": arguments}}
        turns: Messages = [
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": "", "tool_calls": [call | function]},
            {"role": "tool", "content": result, "tool_call_id": call["id"]},
        ]
        with suppress(DistillError, StopIteration):
            rest = self._prompter.render(turns, tools, {}).partition(_SLOT)[2]
            tokens = self._template.encode_continuation(rest)
            ends = self._template.model.end_tokens
            return tokens[next(n for n, token in enumerate(tokens) if token in ends) :]
        return []

    def _turn(self, before: str, task: str, after: str, *, first: bool = False) -> Parts:
        template = self._template
        start, *rest = _GAP.split(task)
        texts = [before + start, *rest[1::2]]
        texts[-1] += self._request + (after or "\n")
        encode: Callable[[str], list[int]] = template.encode_continuation
        parts: Parts = [(template.encode_start if first else encode)(texts[0])]
        for gap, text in zip(rest[::2], texts[1:], strict=True):
            parts += [self._gaps[gap], encode(text)]
        return parts


def any_temperature(rng: Random) -> float:
    """Drafts are used on both kinds of text, and greedy text repeats itself far more."""
    return rng.choice((TEMPERATURE, 0))


def _declared(name: str) -> dict[str, Any]:
    tool = SEEDS["tools"][name]
    properties = {
        key: {"type": kind, "description": f"The {key.replace('_', ' ')}."}
        for key, kind in tool["parameters"].items()
    }
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": tool["description"], "parameters": schema}
    return {"type": "function", "function": function}


def _prompt_length(parts: Parts) -> int:
    """Gives the most tokens that can come before the first answer."""
    length = 0
    for part in parts:
        if isinstance(part, Write) and part.role == Role.ANSWER:
            break
        length += part.most if isinstance(part, Write) else len(part)
    return length
