"""Keeps a long run of like characters from ending the process in llama.cpp's tokenizer.

Most pre-tokenizers are C++ regular expressions, which recurse once for each character of a match.
"""

import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from distill.util.errors import BadValue

LONGEST_RUN = 250_000  # characters
LONGEST_SLOW_RUN = 4096

_STACK = 250 << 20  # A character takes up to a third of a KiB. Only what is used takes memory.
_SAFE_RUN = 256  # on any thread's stack
# Whatever a pre-tokenizer can match lies within one of these, but for a character or two.
_RUNS = r"[^.,\n]+", r"[\W_]+"
# For these, the time grows with the square of a run's length.
_SLOW_RUNS = {"deepseek-llm": r"\s+", "jais-2": r"\s+", "superbpe": r"\d+", "tekken-num3": r"\d+"}

_sizing = threading.Lock()  # The size of a new thread's stack is a setting of the whole process.


def guarded(tokenise: Callable[[], list[int]], text: str, pre_tokenizer: str) -> list[int]:
    """Calls `tokenise` with as much stack as `text` may need."""
    if len(text) <= _SAFE_RUN or (longest := max(_longest(r, text) for r in _RUNS)) <= _SAFE_RUN:
        return tokenise()
    _require_at_most(longest, LONGEST_RUN, "characters that are alike, or have no stop or comma,")
    if slow := _SLOW_RUNS.get(pre_tokenizer):
        _require_at_most(_longest(slow, text), LONGEST_SLOW_RUN, "spaces or digits")
    with ThreadPoolExecutor(1) as thread:
        with _sizing:
            usual = threading.stack_size(_STACK)
            try:
                tokens = thread.submit(tokenise)
            finally:
                threading.stack_size(usual)
        return tokens.result()


def _longest(run: str, text: str) -> int:
    return max(map(len, re.findall(run, text)), default=0)


def _require_at_most(length: int, limit: int, what: str) -> None:
    if length > limit:
        raise BadValue(
            f"the text has {length:,} {what} in a row, and llama.cpp's tokenizer can take "
            f"{limit:,}. Break them up."
        )
