"""Drafts with a model that has another vocabulary than the target's."""

from collections import defaultdict, deque

import numpy as np

from distill.decode.drafters import Drafter
from distill.decode.drafters.model import ModelDrafter
from distill.decode.drafters.translation import Translation
from distill.decode.sampling import Guess, Sampler
from distill.llamacpp.contexts.passes import Passes, alone
from distill.llamacpp.vocabulary.token_bytes import TokenBytes

_LIKELIEST = 24  # of the draft's tokens, that are translated for one guess
_NEGLIGIBLE = 12  # nats below the likeliest
_RECENT = 8  # guesses


class ForeignDrafter(Drafter):
    """Each of its tokens votes for the target's token that would start the same text.

    The text may end inside one of the draft's tokens, as " 19" does in " 1984". So the tokens that
    could have stood in place of its last one, and go further, vote too.
    """

    def __init__(self, model: ModelDrafter, target: TokenBytes, draft: TokenBytes) -> None:
        self._model = model
        self._draft = draft
        self._vocab = len(target.pieces)
        self._translation = Translation(target, draft)
        self._settled = 0
        self._recent: deque[tuple[list[int], np.ndarray]] = deque(maxlen=_RECENT)

    def align(self, context: list[int], settled: int) -> None:
        self._settled = min(self._settled, settled)
        if not settled:  # Another text starts, so the model must forget now.
            self._recent.clear()
            self._translated(context)

    def backlog(self, context: list[int]) -> int:
        return self._model.backlog(self._translated(context))

    def skip_to_last(self, context: list[int], last: int) -> None:
        self._model.skip_to_last(self._translated(context), last)

    def read(self, context: list[int]) -> Passes[None]:
        return self._model.read(self._translated(context))

    def guess(self, context: list[int], sampler: Sampler) -> Passes[Guess | None]:
        return sampler.guess((yield from self._logits(context)))

    def distributions(self, context: list[int], rows: int, sampler: Sampler) -> np.ndarray:
        probs = np.zeros((rows, self._vocab), np.float32)
        for row in range(rows):
            logits = alone(self._logits(context[: len(context) - rows + row + 1]))
            if np.isfinite(logits).any():
                probs[row] = sampler.probs(logits)
        return probs

    def _translated(self, context: list[int]) -> list[int]:
        unchanged = self._translation.follow(context, min(self._settled, len(context)))
        self._settled = len(context)
        self._model.align(self._translation.tokens, unchanged)
        return self._translation.tokens

    def _logits(self, context: list[int]) -> Passes[np.ndarray]:
        logits = np.full(self._vocab, -np.inf, np.float32)
        if votes := (yield from self._votes(self._translated(context))):
            logits[list(votes)] = np.log(np.maximum(list(votes.values()), 1e-30))
        return logits

    def _votes(self, own: list[int]) -> Passes[dict[int, float]]:
        votes: dict[int, float] = defaultdict(float)

        def cast(tokens: np.ndarray, log_odds: np.ndarray, offset: int) -> None:
            best = np.argpartition(log_odds, -min(_LIKELIEST, len(tokens)))[-_LIKELIEST:]
            odds = np.exp(log_odds[best].clip(max=50))
            for token, weight in zip(tokens[best].tolist(), odds.tolist(), strict=True):
                if (choice := self._translation.in_target(token).get(offset)) is not None:
                    votes[choice] += weight

        if not own:
            return votes
        longer = self._draft.extensions(own[-1])[: None if len(own) > 1 else 0]
        if not (rows := (yield from self._rows(own, both=bool(len(longer))))):
            return votes
        before, after = rows
        if len(longer) and np.isfinite(exact := before[own[-1]]):
            cast(longer, before[longer] - exact, len(self._draft.pieces[own[-1]]))
        if np.isfinite(most := after.max()):
            likely = np.flatnonzero(after >= most - _NEGLIGIBLE)
            shifted = after[likely] - most
            cast(likely, shifted - np.log(np.exp(shifted).sum()), 0)
        return {token: weight for token, weight in votes.items() if weight > 0}

    def _rows(self, own: list[int], *, both: bool) -> Passes[tuple[np.ndarray, ...]]:
        """Gives the logits before the last token, if `both` are wanted, and after it.

        An earlier guess has often left the first, which saves reading a token again.
        """
        start = own[:-1]
        before = next((row for tokens, row in self._recent if tokens == start), None)
        if not (output := (yield from self._model.output(own, 1 + (both and before is None)))):
            return ()
        rows = output.logits
        self._recent.appendleft((list(own), rows[-1].copy()))
        return rows[0] if before is None else before, rows[-1]
