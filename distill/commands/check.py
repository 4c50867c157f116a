from pathlib import Path
from typing import Any

from distill.models import vocabulary_of
from distill.vocab import mismatches


def check_draft(target: str | Path, draft: str | Path) -> dict[str, Any]:
    """Whether llama.cpp would let `draft` speculate for `target`.

    Returns `compatible`, and `problems`: a sentence for each differing token or flag.
    """
    problems = mismatches(vocabulary_of(target), vocabulary_of(draft))
    return {
        "format": 1,
        "target": str(target),
        "draft": str(draft),
        "compatible": not problems,
        "problems": problems,
    }
