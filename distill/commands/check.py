from pathlib import Path
from typing import Any

from distill.export.tokenizer import vocabulary_of
from distill.llamacpp.vocab import mismatches
from distill.methods import head_of
from distill.models.locating import locate
from distill.models.weights import open_gguf, outline


def check_draft(target: str | Path, draft: str | Path) -> dict[str, Any]:
    """Says whether llama.cpp would let `draft` speculate for `target`.

    Returns `compatible`, and `problems`: a sentence for each differing token or flag.
    """
    problems = mismatches(vocabulary_of(target), vocabulary_of(draft))
    path = locate(draft, weights=False)
    head = head_of(path)
    if head and not head.spec_type:
        problems.append(f"stock llama.cpp can't load {head.title}, which only our decoder runs")
    elif head and path.is_file():
        problems += head.mismatches(open_gguf(path), *outline(locate(target, weights=False)))
    return {
        "format": 1,
        "target": str(target),
        "draft": str(draft),
        "compatible": not problems,
        "problems": problems,
        "head": bool(head),
    }
