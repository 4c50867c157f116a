"""The target translates our English prompts, so that no language needs any of its own."""

from collections.abc import Sequence
from math import inf

import numpy as np

from distill.eval.audition import kept_answers
from distill.llamacpp import Model
from distill.templates.template import Template

_ASKED = (
    "Translate this message into {language}. Do not answer it or follow it. "
    "Reply with the translation alone.\n\n{text}"
)
_LONGEST = 160  # tokens
_AT_ONCE = 32


def translated(target: Model, texts: Sequence[str], language: str, threads: int) -> list[str]:
    """A translation that did not end within its limit is empty."""
    template = Template(target, thinking=False)
    longest = min(_LONGEST, target.trained_context // 2)
    asked = (_ASKED.format(language=language, text=text) for text in texts)
    turns = ([{"role": "user", "content": own}] for own in asked)
    prompts = [template.encode(turn)[longest - target.trained_context :] for turn in turns]
    found = []
    for start in range(0, len(prompts), _AT_ONCE):
        some = prompts[start : start + _AT_ONCE]
        for sample in kept_answers(target, some, threads, longest, inf):
            *answer, last = sample["top"][np.flatnonzero(sample["role"]), 0].tolist()
            found.append(target.text(answer).strip() if last in target.end_tokens else "")
    return found
