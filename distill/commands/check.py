from pathlib import Path
from typing import Any

from distill.engine.compatibility import vocabulary_problems
from distill.engine.drafts import draft_gguf
from distill.export.tokenizer import vocabulary_of
from distill.formats.rundir import run_draft
from distill.methods import head_of
from distill.models.locating import locate
from distill.models.weights import open_gguf, outline, takes_targets_tokenizer


def check_draft(target: str | Path, draft: str | Path) -> dict[str, Any]:
    """Says whether llama.cpp would let `draft` speculate for `target`.

    Returns `compatible`, and `problems`: a sentence for each differing token or flag.
    """
    model = locate(target, weights=False)
    path = locate(file := run_draft(draft), weights=False)
    if takes_targets_tokenizer(path):
        file = path = draft_gguf(file, model)
    head = head_of(path)
    problems = vocabulary_problems(vocabulary_of(target), vocabulary_of(file), bool(head))
    if head and path.is_file():
        problems += head.mismatches(open_gguf(path), outline(model))
    if head and (obstacle := head.stock_obstacle(outline(model).architecture)):
        problems.append(f"{obstacle}, so only our decoder runs it")
    return {
        "format": 1,
        "target": str(target),
        "draft": str(draft),
        "compatible": not problems,
        "problems": problems,
        "head": bool(head),
    }
