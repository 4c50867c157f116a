"""Says how much of a cached text a prompt may reuse, without letting it read that text back.

If any shared start counted, a client could guess another's prompt a token at a time, from the
count of cached tokens or from the time. So reuse ends only where a long guess had to be right.
"""

from collections.abc import Container, Hashable
from dataclasses import dataclass

from distill.util.tokens import shared_prefix

BLOCK = 128  # tokens

_TAIL = 4  # A stop string or a trimmed space can change an answer's last tokens.


@dataclass(frozen=True)
class Origin:
    """Says whose text a cache holds."""

    scope: Hashable  # Nothing is reused from another scope.
    asked: int  # So many of its tokens were the prompt.
    keeps: bool = True  # It is worth keeping once it has lost its slot.


def reusable(
    held: list[int], origin: Origin, prompt: list[int], scope: Hashable, marks: Container[int]
) -> int:
    """Gives whole blocks, whole messages, or all of the earlier prompt or answer.

    `marks` are the tokens that part messages. With no scope, any shared start counts.
    """
    if origin.scope != scope:
        return 0
    shared = shared_prefix([held, prompt])
    if scope is None:
        return shared
    blocks = shared - shared % BLOCK
    messages = next((end for end in range(shared, blocks, -1) if held[end - 1] in marks), blocks)
    ends = origin.asked, max(len(held) - _TAIL, origin.asked), len(held)
    return max([messages, *(end for end in ends if end <= shared)])
