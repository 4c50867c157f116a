"""A script asks the teacher to answer the user's prompts, or prompts of its own."""

import re
import tomllib
from collections.abc import Callable
from importlib.resources import files
from random import Random

from distill.formats.cache import Role
from distill.generate.capacity import CONVERSATION
from distill.generate.conversation import Script, Write
from distill.templates.template import Template

ANSWER = Write(Role.ANSWER, temperature=0.7, most=160)
GREEDY_ANSWER = Write(Role.ANSWER, temperature=0, most=160)

_KINDS = {"chat": 7, "code": 2, "maths": 3, "translation": 1, "summary": 3, "passage": 4}
_DOCUMENT = Write(Role.ASKED, 1.0, CONVERSATION, CONVERSATION)
_FOLLOW_UPS = 4
_GAP = re.compile(r"<(sentence|question|passage|code)>")


class SelfPrompter:
    """Opens the user's turn and lets the teacher finish it, so the prompts are trained on too."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._before, self._after = template.around_user_turn()
        self._between = template.between_turns()
        self._seeds = tomllib.loads((files(__package__) / "seeds.toml").read_text("utf-8"))
        texts = [template.model.text([token]) for token in range(template.model.vocab_size)]
        self._words = [t[1:] for t in texts[:30_000] if re.fullmatch(" [a-z]{5,}", t)] or ["garden"]
        self._proper = [t[1:] for t in texts if re.fullmatch(" [A-Z][a-z]{4,}", t)] or ["Marlow"]

        def ending(pattern: str) -> frozenset[int]:
            return frozenset(i for i, text in enumerate(texts) if re.search(pattern, text))

        sentence_end = ending(r"[.?!][\"')]?\s*$|\n")
        self._gaps = {
            "sentence": Write(Role.ASKED, 1.0, 48, 5, sentence_end),
            "question": Write(Role.ASKED, 1.0, 40, 2, ending(r"\?|\n")),
            "passage": Write(Role.ASKED, 0.9, 160, 90, sentence_end),
            "code": Write(Role.ASKED, 0.8, 90, 40, ending(r"\n")),
        }

    def script(self, rng: Random) -> Script:
        """Tasks follow each other until the context ends, which keeps the batch full."""
        script = self._exchange(self._before, self._template.encode_start, rng)
        if self._between is not None:
            for _ in range(_FOLLOW_UPS):
                script += self._exchange(self._between, self._template.encode_continuation, rng)
        return script

    def document(self, rng: Random) -> Script:
        """The teacher continues an opening as plain text, outside its chat template."""
        opening = self._fill(rng.choice(self._seeds["lists"]["document"]), rng)
        return [self._template.encode_start(opening), _DOCUMENT]

    def _exchange(self, lead: str, encode_lead: Callable[[str], list[int]], rng: Random) -> Script:
        (kind,) = rng.choices(list(_KINDS), list(_KINDS.values()))
        task = self._fill(rng.choice(self._seeds["tasks"][kind]), rng)
        first, *rest = _GAP.split(lead + task + (self._after or "\n"))
        script: Script = [encode_lead(first)]
        for gap, text in zip(rest[::2], rest[1::2], strict=True):
            script += [self._gaps[gap], self._template.encode_continuation(text)]
        # Drafts are used on both kinds of text, and greedy text repeats itself far more.
        return [*script, rng.choice((ANSWER, GREEDY_ANSWER))]

    def _fill(self, text: str, rng: Random) -> str:
        def entry(match: re.Match[str]) -> str:
            if match[1] == "number":
                return str(rng.randint(2, rng.choice((12, 40, 99))))
            lists = self._seeds["lists"] | {"word": self._words, "proper": self._proper}
            return self._fill(rng.choice(lists[match[1]]), rng)

        return re.sub(r"\{(\w+)\}", entry, text).rstrip(" ")
