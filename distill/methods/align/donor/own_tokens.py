"""Rewrites the teacher's text, and its distributions, in a donor's own tokens."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import accumulate

import numpy as np

from distill.decode.drafters.translation import Translation
from distill.formats.samples import ROW, Sample
from distill.llamacpp import Model
from distill.llamacpp.vocabulary.token_bytes import TokenBytes


class OwnTokens:
    """The donor reads the text as it will when it drafts.

    Where a token of each starts at the same byte, the teacher's tokens pass their chances on to
    the donor's first pieces of them. Inside a teacher's token, the text says what follows.
    """

    def __init__(self, target: Model, donor: Model) -> None:
        self._target = TokenBytes(target)
        self._donor = TokenBytes(donor)
        self._translation = Translation(self._target, self._donor)
        self._first_piece = cache(self._find_first_piece)

    def __call__(self, sample: Sample) -> Sample:
        tokens = [*sample["token"].tolist(), int(sample["top"][-1, 0])]
        self._translation.follow(tokens, 0)
        own = self._translation.tokens
        rows = np.zeros(max(len(own) - 1, 0), ROW)
        rows["token"] = own[:-1]
        rows["top"] = -1
        rows["logprob"] = -np.inf
        for place, covering, starts_it in self._alignment(tokens):
            if not (place and covering and (before := sample[covering - 1])["role"]):
                continue
            chances = {own[place]: 1.0}
            if starts_it:
                chances = self._chances(before, tokens[covering], own[place]) or chances
            ranked = sorted(chances, key=chances.__getitem__, reverse=True)
            rows["role"][place - 1] = before["role"]
            rows["top"][place - 1, : len(ranked)] = ranked
            rows["logprob"][place - 1, : len(ranked)] = np.log([chances[t] for t in ranked])
        return rows

    def _alignment(self, tokens: list[int]) -> Iterator[tuple[int, int, bool]]:
        """Gives each own token's place, that of the teacher's over it, and if both start there."""
        for theirs, ours in self._translation.words():
            lengths = (len(self._target.pieces[tokens[at]]) for at in theirs)
            starts = list(accumulate(lengths, initial=0))[:-1]
            offset = 0
            for place in ours:
                covering = int(np.searchsorted(starts, offset, "right")) - 1
                yield place, theirs[covering], starts[covering] == offset
                offset += len(self._donor.pieces[self._translation.tokens[place]])

    def _chances(self, row: np.void, written: int, own: int) -> dict[int, float]:
        chances: dict[int, float] = defaultdict(float)
        odds = np.exp(row["logprob"], dtype=float).tolist()
        for token, chance in zip(row["top"].tolist(), odds, strict=True):
            if chance and (first := own if token == written else self._first_piece(token)) >= 0:
                chances[first] += chance
        return chances

    def _find_first_piece(self, token: int) -> int:
        if token in self._target.model.end_tokens:
            return self._donor.model.eos
        piece = self._target.pieces[token]
        if token in self._target.control:
            return self._donor.control_ids.get(piece, -1)
        return next(iter(self._donor.encode(piece)), -1)


def translated_uses(uses: np.ndarray, target: Model, donor: Model) -> np.ndarray:
    """Passes each of the target's tokens' uses on to the donor's pieces of its text."""
    pieces = TokenBytes(donor)
    own = np.zeros(donor.vocab_size)
    for token in np.flatnonzero(uses).tolist():
        own[pieces.encode(target.piece(token, special=False))] += uses[token]
    return own
