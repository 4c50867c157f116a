"""Keeps the KV caches of several conversations, so that one does not cost another its prefix."""

from distill.llamacpp import Context
from distill.llamacpp.saved import Saved, saved_bytes
from distill.util.tokens import shared_prefix

# Copying a cache pays only if reading would take much longer.
_FEWEST = 32  # tokens
_LEAST_SHARE = 1 / 8


class Prefixes:
    """The one that was used longest ago makes room for a new one."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._kept: list[Saved] = []

    @property
    def bytes(self) -> int:
        return sum(saved.bytes for saved in self._kept)

    def prepare(self, target: Context, prompt: list[int]) -> None:
        """Keeps what reading `prompt` would lose, and brings back what it can go on from."""
        held = target.tokens[0]
        shared = target.resume_point(shared_prefix([held, prompt[:-1]]))
        best = max(self._kept, key=lambda saved: saved.reusable(prompt), default=None)
        if best and best.reusable(prompt) < shared + _FEWEST:
            best = None
        if best:
            self._kept.remove(best)
        if _is_worth_keeping(held, shared):
            self._keep(target)
        if best:
            best.restore(target)
            # Another conversation may only have shared its opening.
            if _is_worth_keeping(best.tokens, best.reusable(prompt)):
                self._make_room(best.bytes)
                self._kept.append(best)

    def _keep(self, target: Context) -> None:
        held = target.tokens[0]
        if (size := saved_bytes(target)) <= self._most_bytes:
            self._kept = [old for old in self._kept if held[: len(old.tokens)] != old.tokens]
            self._make_room(size)
            self._kept.append(Saved(target))

    def _make_room(self, size: int) -> None:
        while self.bytes + size > self._most_bytes:
            del self._kept[0]


def _is_worth_keeping(tokens: list[int], shared: int) -> bool:
    return len(tokens) - shared >= max(_FEWEST, _LEAST_SHARE * len(tokens))
