"""A trimmed head scores only the common tokens, which are chosen here."""

import numpy as np
from gguf import TokenType

from distill.export.tokenizer import TOKENS
from distill.formats.gguf_file import Metadata

# A token's use is taken to fall with its id. These are that guess's weight and its offset.
# The weight is small, since the early ids are English: a larger one crowds out another language.
_PRIOR = 30
_FLAT = 300
_TILE = 32  # llama.cpp's fastest kernels need row counts that divide by this.


def common_tokens(
    keys: Metadata, count: int, uses: np.ndarray | None = None, multiple: int = _TILE
) -> list[int]:
    """Picks about `count` tokens: control tokens, the most used, and then the earliest.

    Tokenizers number their tokens roughly by frequency.
    """
    size = len(keys[TOKENS].value)
    uses = np.zeros(size) if uses is None else uses
    score = uses + _PRIOR / (np.arange(size) + _FLAT)
    if kinds := keys.get("tokenizer.ggml.token_type"):
        score[np.flatnonzero(np.array(kinds.value) == TokenType.CONTROL)[: count // 16]] = np.inf
    count = min(max(count // multiple, 1) * multiple, size)
    return sorted(np.argsort(-score, kind="stable")[:count].tolist())
