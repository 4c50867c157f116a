"""The teacher writes new prompts in the user's manner, by finishing the start of one of theirs.

That keeps the language, the system prompt and the tools, and asks no skill of a small teacher.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random

from distill.data.prompts import Prompt
from distill.data.split import DiskPrompts
from distill.formats.samples import Role
from distill.generate.conversation import Parts, Write
from distill.templates.prompting import Prompter
from distill.templates.template import Template
from distill.util.errors import DistillError
from distill.util.tokens import shared_prefix

_SLOT = "DRAFTSMITHTURN"
_TEMPERATURE = 0.9
_MOST_REWRITTEN = 256  # tokens
_LEAST_KEPT = 2  # tokens
_SPARE = 16  # A sentence may take so many more tokens to end.


@dataclass(frozen=True)
class Manner:
    examples: DiskPrompts | Sequence[Prompt] = ()
    request: str = ""  # This ends each of the teacher's own general prompts.


def varied(template: Template, manner: Manner, sentence_ends: frozenset[int], rng: Random) -> Parts:
    """Gives a prompt with a gap, or nothing if the template refuses it.

    What it shares with another example, such as an instruction before or after, stays as it is.
    """
    own, other = (
        _to_last_question(manner.examples[rng.randrange(len(manner.examples))]) for _ in "ab"
    )
    opening, middle, closing = _parted(own.messages[-1]["content"], other.messages[-1]["content"])
    with suppress(DistillError, ValueError):
        before, after = _around(template, own)
        tokens = template.encode_continuation(middle)
        least = max(min(_LEAST_KEPT, len(tokens)), len(tokens) - _MOST_REWRITTEN)
        kept = rng.randint(least, max(least, (least + len(tokens)) // 2))
        rest = len(tokens) - kept
        gap = Write(Role.ASKED, _TEMPERATURE, rest + _SPARE, 2 * rest // 3 + 1, sentence_ends)
        start = template.encode_start(before + opening) + tokens[:kept]
        return [start, gap, template.encode_continuation(closing + after or "\n")]
    return []


def _to_last_question(prompt: Prompt) -> Prompt:
    """An agent's trace may end at a tool's result."""
    asked = [number for number, turn in enumerate(prompt.messages) if turn["role"] == "user"]
    return replace(prompt, messages=prompt.messages[: max(asked, default=0) + 1])


def _around(template: Template, prompt: Prompt) -> list[str]:
    if prompt.is_raw:
        return ["", ""]
    messages = [*prompt.messages[:-1], prompt.messages[-1] | {"content": _SLOT}]
    return Prompter(template).render(messages, prompt.tools, prompt.values).split(_SLOT)


def _parted(text: str, other: str) -> tuple[str, str, str]:
    """The opening ends before a space, and the closing starts a line or a sentence."""
    if text == other:
        return "", text, ""
    opening = "".join((text[: shared_prefix([text, other])] + "?").rsplit(maxsplit=1)[:-1])
    rest = text[len(opening) :]
    shared = rest[len(rest) - shared_prefix([rest[::-1], other[::-1]]) :]
    start = re.search(r"\n|(?<=[.?!]) ", shared)
    end = len(rest) - len(shared) + start.start() if start else len(rest)
    return opening, rest[:end], rest[end:]
