from pathlib import Path
from typing import Any

from distill.llamacpp import MEDUSA
from distill.llamacpp.head import misfits
from distill.llamacpp.vocab import mismatches
from distill.methods.files import reads_states, vocabulary_of
from distill.models.locating import locate
from distill.models.weights import open_gguf, outline


def check_draft(target: str | Path, draft: str | Path) -> dict[str, Any]:
    """Whether llama.cpp would let `draft` speculate for `target`.

    Returns `compatible`, and `problems`: a sentence for each differing token or flag.
    """
    problems = mismatches(vocabulary_of(target), vocabulary_of(draft))
    path = locate(draft, weights=False)
    kind = outline(path)[0]
    if kind == "eagle3" and path.is_file():
        problems += misfits(open_gguf(path), *outline(locate(target, weights=False)))
    elif kind == MEDUSA:
        problems.append("stock llama.cpp can't load Medusa heads, which run only in our decoder")
    return {
        "format": 1,
        "target": str(target),
        "draft": str(draft),
        "compatible": not problems,
        "problems": problems,
        "head": reads_states(path),
    }
