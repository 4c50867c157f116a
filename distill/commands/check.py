from pathlib import Path
from typing import Any

from distill.hub import locate
from distill.llamacpp.head import misfits
from distill.models import vocabulary_of
from distill.vocab import mismatches
from distill.weights import open_gguf, outline


def check_draft(target: str | Path, draft: str | Path) -> dict[str, Any]:
    """Whether llama.cpp would let `draft` speculate for `target`.

    Returns `compatible`, and `problems`: a sentence for each differing token or flag.
    """
    problems = mismatches(vocabulary_of(target), vocabulary_of(draft))
    path = locate(draft, weights=False)
    if is_head := path.is_file() and (file := open_gguf(path)).architecture == "eagle3":
        problems += misfits(file, *outline(locate(target, weights=False)))
    return {
        "format": 1,
        "target": str(target),
        "draft": str(draft),
        "compatible": not problems,
        "problems": problems,
        "head": is_head,
    }
