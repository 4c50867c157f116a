"""Keeps the KV caches of several conversations, so that one does not cost another its prefix."""

from collections.abc import Hashable

from distill.decode.reuse import Origin, reusable
from distill.llamacpp import Context
from distill.llamacpp.saved import Saved, saved_bytes

# Copying a cache pays only if reading would take much longer.
_FEWEST = 32  # tokens
_LEAST_SHARE = 1 / 8


class Prefixes:
    """The one that was used longest ago makes room for a new one."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._kept: dict[Saved, Origin] = {}
        self._origin = Origin(object(), 0)  # of what the target holds

    @property
    def bytes(self) -> int:
        return sum(saved.bytes for saved in self._kept)

    def prepare(self, target: Context, prompt: list[int], scope: Hashable) -> int:
        """Leaves in `target` only what `prompt` may go on from, and gives its length."""

        def usable(text: Context | Saved, tokens: list[int], origin: Origin) -> int:
            marks = target.model.control_tokens
            return text.resume_point(reusable(tokens, origin, prompt, scope, marks))

        held = target.tokens[0]
        shared = usable(target, held, self._origin)
        others = {
            saved: usable(saved, saved.tokens, origin) for saved, origin in self._kept.items()
        }
        best = max(others, key=others.__getitem__, default=None)
        if best and others[best] < shared + _FEWEST:
            best = None
        origin = self._kept.pop(best) if best else self._origin
        if _is_worth_keeping(held, shared):
            self._keep(target)
        if best:
            best.restore(target)
            # Another conversation may only have shared its opening.
            if _is_worth_keeping(best.tokens, others[best]):
                self._make_room(best.bytes)
                self._kept[best] = origin
        allowed = reusable(target.tokens[0], origin, prompt, scope, target.model.control_tokens)
        reused = target.resume_point(allowed)
        target.rewind(allowed)
        self._origin = Origin(scope, len(prompt))
        return reused

    def _keep(self, target: Context) -> None:
        held = target.tokens[0]
        if (size := saved_bytes(target)) <= self._most_bytes:
            for old, origin in list(self._kept.items()):
                if origin.scope == self._origin.scope and held[: len(old.tokens)] == old.tokens:
                    del self._kept[old]
            self._make_room(size)
            self._kept[Saved(target)] = self._origin

    def _make_room(self, size: int) -> None:
        while self.bytes + size > self._most_bytes:
            del self._kept[next(iter(self._kept))]


def _is_worth_keeping(tokens: list[int], shared: int) -> bool:
    return len(tokens) - shared >= max(_FEWEST, _LEAST_SHARE * len(tokens))
