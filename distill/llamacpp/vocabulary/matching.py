"""Applies llama.cpp's rule for which drafts a target accepts, and finds how to meet it."""

from dataclasses import dataclass

import numpy as np

MAX_SIZE_GAP = 128
FIRST_COMPARED = 5  # llama.cpp ignores the text of lower ids
_SHARED = 0.9  # of the target's tokens. Llama 3 has all of Granite 4's, and a quarter more.


@dataclass(frozen=True)
class Vocabulary:
    """Holds a vocabulary as llama.cpp sees it, with its defaults applied."""

    kind: str
    tokens: list[str]
    added_bos: int | None  # the token put before every text, if any
    added_eos: int | None


def mismatches(target: Vocabulary, draft: Vocabulary) -> list[str]:
    """Lists every reason for which llama.cpp would refuse to speculate."""
    found = []
    if target.kind != draft.kind:
        found.append(f"the tokenizer is {target.kind} in the target and {draft.kind} in the draft")
    for name, ours, theirs in (
        ("bos", target.added_bos, draft.added_bos),
        ("eos", target.added_eos, draft.added_eos),
    ):
        if (ours is None) != (theirs is None):
            found.append(
                f"add_{name}_token is {ours is not None} in the target "
                f"and {theirs is not None} in the draft"
            )
        elif ours != theirs:
            found.append(f"{name}_token_id is {ours} in the target and {theirs} in the draft")
    if abs(len(target.tokens) - len(draft.tokens)) > MAX_SIZE_GAP:
        found.append(
            f"the vocabulary has {len(target.tokens)} tokens in the target and "
            f"{len(draft.tokens)} in the draft (sizes may differ by {MAX_SIZE_GAP})"
        )
    shared = range(FIRST_COMPARED, min(len(target.tokens), len(draft.tokens)))
    if differing := [i for i in shared if target.tokens[i] != draft.tokens[i]]:
        first = differing[0]
        count = len(differing)
        found.append(
            f"token {first} is {target.tokens[first]!r} in the target and {draft.tokens[first]!r} "
            f"in the draft ({count} {'token differs' if count == 1 else 'tokens differ'})"
        )
    return found


def is_foreign(target: Vocabulary, draft: Vocabulary) -> bool:
    """Says whether the draft lacks many of the target's ids, so that only text can pass between."""
    if "none" in (target.kind, draft.kind):  # A dummy model has no tokenizer.
        return False
    same = sum(a == b for a, b in zip(target.tokens, draft.tokens, strict=False))
    return same < _SHARED * len(target.tokens)


def same_language(target: list[str], draft: list[str]) -> bool:
    """Says whether two vocabularies are variants of one tokenizer."""
    wanted = set(target)
    return len(wanted.intersection(draft)) >= _SHARED * len(wanted)


def source_rows(target: list[str], draft: list[str]) -> np.ndarray:
    """Gives the draft's row that stands for each target token, or -1.

    Between variants of one tokenizer, a token that the draft lacks takes the row with its own id
    if the target has no use for that row: fine-tunes rename reserved tokens in place.
    """
    by_text = {text: row for row, text in enumerate(draft)}
    wanted = set(target)
    renamed = {row for row, text in enumerate(draft) if text not in wanted}
    if not same_language(target, draft):
        renamed.clear()
    return np.array([by_text.get(text, i if i in renamed else -1) for i, text in enumerate(target)])
