"""Translates a target's tokens into a draft's vocabulary, and back, by way of their bytes."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate

from distill.llamacpp.vocabulary.token_bytes import TokenBytes
from distill.util.tokens import shared_prefix

_LONGEST_WORD = 16  # tokens, for scripts that have no spaces
_REMEMBERED = 1 << 15


class Translation:
    """`tokens` is the context as the draft reads it.

    It goes word by word, since a tokenizer may split the end of a text anew as the text grows, but
    leaves earlier words alone.
    """

    def __init__(self, target: TokenBytes, draft: TokenBytes) -> None:
        self._target = target
        self._draft = draft
        bos = draft.model.vocabulary.added_bos
        self.tokens = [] if bos is None else [bos]
        self._context: list[int] = []
        self._starts = [(0, len(self.tokens))]  # of each word, in both
        self._word = lru_cache(_REMEMBERED)(self._translate)
        self.in_target = lru_cache(_REMEMBERED)(self._in_target)

    def follow(self, context: list[int], settled: int) -> int:
        """Takes a context with `settled` unchanged tokens, and gives that count for `tokens`."""
        same = min(settled, len(self._context))
        same += shared_prefix([self._context[same:], context[same : len(self._context)]])
        while len(self._starts) > 1 and self._starts[-1][0] >= same:
            self._starts.pop()
        start, unchanged = self._starts[-1]
        del self.tokens[unchanged:], self._context[same:]
        self._context += [t if 0 <= t < len(self._target.pieces) else 0 for t in context[same:]]
        for end in range(start + 1, len(context)):
            if self._starts_word(end, end - start):
                self.tokens += self._word(tuple(self._context[start:end]))
                self._starts.append((start := end, len(self.tokens)))
        self.tokens += self._word(tuple(self._context[start:]))
        return unchanged

    def words(self) -> Iterator[tuple[range, range]]:
        """Gives each word's places in the context, and in `tokens`."""
        ends = [*self._starts[1:], (len(self._context), len(self.tokens))]
        for start, end in zip(self._starts, ends, strict=True):
            yield range(start[0], end[0]), range(start[1], end[1])

    def _starts_word(self, at: int, length: int) -> bool:
        before, token = self._context[at - 1 : at + 1]
        piece = self._target.pieces[token]
        control = self._target.control
        if before in control or token in control:
            return True
        if piece.startswith(b" "):
            return bool(piece.strip()) or not self._target.pieces[before].endswith(b" ")
        return length >= _LONGEST_WORD and not b"\x80" <= piece[:1] < b"\xc0"

    def _translate(self, word: tuple[int, ...]) -> list[int]:
        """A special token that the draft lacks is left out: its name would only confuse it."""
        data = b"".join(self._target.pieces[token] for token in word)
        if not word or word[0] not in self._target.control:
            return self._draft.encode(data)
        own = self._draft.control_ids.get(data)
        return [] if own in (None, self._draft.model.vocabulary.added_bos) else [own]

    def _in_target(self, token: int) -> dict[int, int]:
        """Maps one of the draft's tokens to the target's, by the byte at which each starts."""
        piece = self._draft.pieces[token]
        target = self._target
        if token in self._draft.model.end_tokens and target.model.eos >= 0:
            return {0: target.model.eos}
        if token in self._draft.control:
            return {0: target.control_ids[piece]} if piece in target.control_ids else {}
        tokens = target.encode(piece)
        starts = accumulate((len(target.pieces[t]) for t in tokens), initial=0)
        return dict(zip(starts, tokens, strict=False))
