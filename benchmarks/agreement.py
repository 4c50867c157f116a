"""Whether a draft agrees with its target more often than a peer does, on greedy answers.

Usage: python -m benchmarks.agreement TARGET PROMPTS DRAFT PEER [MORE_DRAFTS...]
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import conclude
from distill.data.prompts import Prompt, fitting, read_prompts
from distill.eval.figures import interval, loops
from distill.eval.race import agreement
from distill.llamacpp import Context, Model
from distill.llamacpp.template import Template
from distill.methods.files import as_gguf
from distill.methods.loading import drafter_for, load
from distill.util.files import cache_home, digest, fingerprint, read_json, write_json
from distill.util.machine import cores

MAX_TOKENS, CONTEXT, TOGETHER = 96, 2048, 16


def greedy_answers(model: Model, prompts: list[list[int]]) -> list[list[int]]:
    """Kept in the cache: they take most of the time, and no draft changes them."""
    kept = cache_home() / "benchmarks" / f"{digest(fingerprint(model.file.parts), prompts)}.json"
    if not kept.exists():
        groups = (prompts[i : i + TOGETHER] for i in range(0, len(prompts), TOGETHER))
        write_json(kept, {"answers": [a for group in groups for a in _together(model, group)]})
    return read_json(kept)["answers"]


def _together(model: Model, prompts: list[list[int]]) -> list[list[int]]:
    context = Context(model, max(map(len, prompts)) + MAX_TOKENS, cores(), len(prompts))
    answers = [[int(context.feed_each({n: prompt}).argmax())] for n, prompt in enumerate(prompts)]
    for _ in range(MAX_TOKENS - 1):  # ended ones go on too, since a gap would split the batch
        logits = context.feed_each({n: answer[-1:] for n, answer in enumerate(answers)})
        for answer, token in zip(answers, logits.argmax(1).tolist(), strict=True):
            answer.append(token)
    ends = ([i for i, token in enumerate(a) if token in model.end_tokens] for a in answers)
    return [
        answer[: end[0] + 1 if end else None] for answer, end in zip(answers, ends, strict=True)
    ]


def scores(target: Path, drafts: Sequence[Path], questions: list[Prompt]) -> np.ndarray:
    """[prompts, drafts + 2]: each draft's hits, then whether the answer loops, and its length."""
    context = Context(model := Model(target), CONTEXT, cores())
    drafters = [drafter_for(context, load(path, 0), CONTEXT, cores()) for path in drafts]
    template, rows = Template(model), []
    prompts = [
        template.encode(question.messages)
        for question in fitting(questions, template, context.size - MAX_TOKENS)
    ]
    for prompt, answer in zip(prompts, greedy_answers(model, prompts), strict=True):
        context.rewind(0)
        hits = agreement(context, [*drafters], prompt, answer, 0).sum(1)
        rows.append([*hits, loops(answer), len(answer)])
    return np.array(rows, float)


def share(hits: np.ndarray, table: np.ndarray) -> dict[str, Any]:
    """Of all the positions in `table`'s answers."""

    def of(sums: np.ndarray) -> float:
        return float(sums[0] / sums[1])

    pairs = np.stack([hits, table[:, -1]], 1)
    raised = interval(pairs, lambda sums: 1 + of(sums))  # it stops at 0, and a lead need not
    return {"share": of(pairs.sum(0)), "ci95": [end - 1 for end in raised]}


def main(target: str, prompts: str, *drafts: str) -> None:
    table = scores(as_gguf(target), list(map(as_gguf, drafts)), read_prompts(Path(prompts)))
    figures = {name: share(table[:, column], table) for column, name in enumerate(drafts)}
    figures["lead"] = share(table[:, 0] - table[:, 1], table)
    if len(fresh := table[table[:, -2] == 0]) > 1:
        figures["lead where the answer does not loop"] = share(fresh[:, 0] - fresh[:, 1], fresh)
    conclude(
        {"prompts": len(table), "looping answers": len(table) - len(fresh), **figures},
        {"ahead of the peer, beyond the noise": figures["lead"]["ci95"][0] > 0},
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
