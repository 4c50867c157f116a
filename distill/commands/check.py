from pathlib import Path
from typing import Any

from distill.hub import locate
from distill.llamacpp.head import misfits
from distill.models import vocabulary_of
from distill.vocab import mismatches
from distill.weights import Weights, open_gguf


def check_draft(target: str | Path, draft: str | Path) -> dict[str, Any]:
    """Whether llama.cpp would let `draft` speculate for `target`.

    Returns `compatible`, and `problems`: a sentence for each differing token or flag.
    """
    problems = mismatches(vocabulary_of(target), vocabulary_of(draft))
    path = locate(draft, weights=False)
    if is_head := path.is_file() and (file := open_gguf(path)).architecture == "eagle3":
        problems += misfits(file, *_outline(locate(target, weights=False)))
    return {
        "format": 1,
        "target": str(target),
        "draft": str(draft),
        "compatible": not problems,
        "problems": problems,
        "head": is_head,
    }


def _outline(model: Path) -> tuple[str, int, int]:
    """Its architecture, width and depth."""
    if model.is_dir():
        weights = Weights(model)
        return weights.family.name, weights.shape.hidden, weights.shape.layers
    file = open_gguf(model)
    name = file.architecture
    return name, file.get(f"{name}.embedding_length"), file.get(f"{name}.block_count")
