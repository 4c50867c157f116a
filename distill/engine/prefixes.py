"""Gives each sequence a slot that holds as much of its prompt as may be reused."""

from collections.abc import Callable
from typing import TypeGuard

from distill.engine.request import Request
from distill.engine.reuse import Origin, reusable
from distill.llamacpp import Slot
from distill.llamacpp.contexts.checkpoints import CheckpointedSlot
from distill.llamacpp.contexts.saved import Saved, saved_bytes

# Copying a cache pays only if reading would take much longer.
_FEWEST = 32  # tokens
_LEAST_SHARE = 1 / 8


class Prefixes:
    """A text stays in its slot until that is needed, and then in up to `most_bytes` of memory.

    The one that was used longest ago goes first. `forget` is told what a slot still holds.
    """

    def __init__(
        self, slots: list[Slot], most_bytes: int, forget: Callable[[Slot, list[int]], None]
    ) -> None:
        self._idle = list(slots)  # The one that was used last comes last.
        self._origins: dict[Slot | Saved, Origin] = dict.fromkeys(slots, Origin(None, 0))
        self._most_bytes = most_bytes
        self._forget = forget
        self._model = slots[0].model

    @property
    def bytes(self) -> int:
        return sum(saved.bytes for saved in self._saved)

    @property
    def idle_cells(self) -> int:
        return sum(len(slot.tokens) for slot in self._idle)

    def take(self, tokens: list[int], request: Request, most: int, spare: int) -> Slot:
        """The slot holds at most `most` of the `tokens`. `spare` cells are left beyond those."""
        marks = frozenset() if request.scope is None else self._model.control_tokens

        def allowed(text: Slot | Saved) -> int:
            origin = self._origins[text]
            is_running = isinstance(text, Slot) and text not in self._idle
            held = text.tokens[: origin.asked] if is_running else text.tokens
            return min(reusable(held, origin, tokens, request.scope, marks), most)

        lengths = {text: allowed(text) for text in self._origins}
        gains = {text: text.resume_point(length) for text, length in lengths.items()}
        slot = max(self._idle, key=gains.__getitem__)
        if self._is_worth_keeping(slot, gains[slot]):
            slot = min(self._idle, key=lambda idle: bool(idle.tokens))
        best = max(gains, key=gains.__getitem__)
        source = best if gains[best] >= gains[slot] + (1 if _shares(best) else _FEWEST) else slot
        if isinstance(source, Saved):  # Making room must not push it out.
            origin = self._origins.pop(source)
        if self._is_worth_keeping(slot, gains[slot]):
            self._save(slot)
        self._idle.remove(slot)
        if source is not slot:
            slot.rewind(0)
            self._copy(source, slot, lengths[source], spare + len(tokens))
        if isinstance(source, Saved) and _loses_much(source, gains[source]):
            self._keep(source, origin)  # Another conversation may only have shared its opening.
        slot.go_back(min(lengths[source], len(slot.tokens)))
        if request.scope is not None:
            self._forget(slot, slot.tokens)
        self._origins[slot] = Origin(request.scope, len(request.prompt), request.keeps)
        return slot

    def give_back(self, slot: Slot) -> None:
        self._idle.insert(len(self._idle) if self._origins[slot].keeps else 0, slot)

    def make_room(self, cells: int) -> None:
        """Empties idle slots until they hold no more than so many cells."""
        for slot in self._idle:
            if slot.tokens and self.idle_cells > cells:
                self._empty(slot)

    def clear_idle(self) -> None:
        """Attention would read their cells too. A text that is too large to save stays."""
        for slot in self._idle:
            if slot.tokens and not 0 < self._most_bytes < saved_bytes(slot):
                self._empty(slot)

    def _empty(self, slot: Slot) -> None:
        if self._is_worth_keeping(slot, 0):
            self._save(slot)
        slot.rewind(0)
        self._forget(slot, [])

    @property
    def _saved(self) -> list[Saved]:
        return [text for text in self._origins if isinstance(text, Saved)]

    def _copy(self, source: Slot | Saved, slot: Slot, length: int, cells: int) -> None:
        """A text whose cells can't be shared is copied whole, if it fits."""
        if _shares(source):
            slot.copy(source, length)
        elif len(source.tokens) <= cells:
            saved = Saved(source) if isinstance(source, Slot) else source
            self.make_room(cells - len(saved.tokens))
            saved.restore(slot)

    def _is_worth_keeping(self, slot: Slot, reused: int) -> bool:
        return self._origins[slot].keeps and _loses_much(slot, reused)

    def _save(self, slot: Slot) -> None:
        if self._most_bytes and saved_bytes(slot) <= self._most_bytes:
            origin = self._origins[slot]
            for old in self._saved:
                is_part = slot.tokens[: len(old.tokens)] == old.tokens
                if is_part and self._origins[old].scope == origin.scope:
                    del self._origins[old]
            self._trim(saved_bytes(slot))
            self._keep(Saved(slot), origin)

    def _keep(self, saved: Saved, origin: Origin) -> None:
        self._trim(saved.bytes)
        self._origins[saved] = origin

    def _trim(self, size: int) -> None:
        while self.bytes + size > self._most_bytes:
            del self._origins[self._saved[0]]


def _shares(text: Slot | Saved) -> TypeGuard[Slot]:
    """With full attention, slots share cells at no cost."""
    return isinstance(text, Slot) and not isinstance(text, CheckpointedSlot)


def _loses_much(text: Slot | Saved, reused: int) -> bool:
    return len(text.tokens) - reused >= max(_FEWEST, _LEAST_SHARE * len(text.tokens))
