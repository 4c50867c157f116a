"""Follows an answer through a grammar, and says which tokens may come next, also after guesses."""

from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher

from distill.decode.grammars import Grammar, first_line
from distill.llamacpp import Model
from distill.llamacpp.chain import NO_TOKEN
from distill.llamacpp.vocabulary.guidance import guidance_tokenizer
from distill.util.errors import BadValue
from distill.util.tokens import shared_prefix


class Constraint:
    def __init__(self, grammar: Grammar, model: Model) -> None:
        self._model = model
        self.ends = sorted(model.end_tokens)
        self._matcher = LLMatcher(guidance_tokenizer(model), grammar.lark, log_level=0)
        self._ahead: list[int] = []  # The matcher has read these guesses.
        self._masks: dict[tuple[int, ...], np.ndarray] = {}  # The target reuses the draft's.
        self._require_sound()
        if self._matcher.try_consume_tokens(list(grammar.written)) < len(grammar.written):
            raise BadValue("the last turn does not start as the schema says. Change one of them.")
        if not self.mask().any():  # A stream can be refused only before it starts.
            raise BadValue(NO_TOKEN)

    def mask(self, guesses: Sequence[int] = ()) -> np.ndarray:
        """Marks the tokens that may follow the answer so far and then these guesses."""
        if (key := tuple(guesses)) not in self._masks:
            allowed = np.zeros(self._model.vocab_size, bool)
            if self._model.end_tokens.isdisjoint(key) and self._go_to(list(key)):
                bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
                self._require_sound()
                allowed = np.unpackbits(bits, count=len(allowed), bitorder="little").view(bool)
            self._masks[key] = allowed
        return self._masks[key]

    def accept(self, token: int) -> None:
        if token in self._model.end_tokens:
            return
        if self._ahead[:1] != [token]:
            self._go_to([token])
        del self._ahead[:1]
        self._masks = {key[1:]: mask for key, mask in self._masks.items() if key[:1] == (token,)}

    def _go_to(self, guesses: list[int]) -> bool:
        kept = shared_prefix([self._ahead, guesses])
        if kept < len(self._ahead):
            self._matcher.rollback(len(self._ahead) - kept)
        self._ahead = guesses[: kept + self._matcher.try_consume_tokens(guesses[kept:])]
        return len(self._ahead) == len(guesses)

    def _require_sound(self) -> None:
        if self._matcher.is_error():
            cause = first_line(self._matcher.get_error())
            raise BadValue(f"the grammar can't be followed: {cause}. Simplify it.")
