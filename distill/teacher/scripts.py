"""What the teacher is asked to write: answers to the user's prompts, or to its own."""

import re
import tomllib
from importlib.resources import files
from random import Random

from distill.cache import Role
from distill.teacher.wave import Script, Write
from distill.template import Template

ANSWER = Write(Role.ANSWER, temperature=0.7, most=192)

_KINDS = {"chat": 7, "code": 2, "maths": 3, "translation": 1, "summary": 3, "passage": 4}
_GAP = re.compile(r"<(sentence|question|passage|code)>")


class SelfPrompter:
    """Opens the user's turn and lets the teacher finish it, so every token it writes is a lesson."""

    def __init__(self, template: Template) -> None:
        self._template = template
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
            "passage": Write(Role.ASKED, 0.9, 170, 110, sentence_end),
            "code": Write(Role.ASKED, 0.8, 90, 40, ending(r"\n")),
        }

    def script(self, rng: Random) -> Script:
        (kind,) = rng.choices(list(_KINDS), list(_KINDS.values()))
        task = self._fill(rng.choice(self._seeds["tasks"][kind]), rng)
        before, after = self._template.around_user_turn()
        first, *rest = _GAP.split(before + task + (after if self._template.is_chat else "\n"))
        script: Script = [self._template.encode_start(first)]
        for gap, text in zip(rest[::2], rest[1::2], strict=True):
            script += [self._gaps[gap], self._template.encode_continuation(text)]
        return [*script, ANSWER]

    def _fill(self, text: str, rng: Random) -> str:
        def entry(match: re.Match[str]) -> str:
            if match[1] == "number":
                return str(rng.randint(2, rng.choice((12, 40, 99))))
            lists = self._seeds["lists"] | {"word": self._words, "proper": self._proper}
            return self._fill(rng.choice(lists[match[1]]), rng)

        return re.sub(r"\{(\w+)\}", entry, text).rstrip(" ")
