"""Samples by llama.cpp's settings and any grammar, with a draft."""

from collections.abc import Callable, Sequence

import numpy as np

from distill.decode.constraint import Constraint
from distill.decode.gbnf import gbnf_grammar
from distill.decode.grammars import Grammar
from distill.decode.sampling import Draw, Guess, Sampler
from distill.llamacpp import Model
from distill.llamacpp.chain import NO_TOKEN, Chain, Sampling
from distill.util.errors import BadValue


class ChainSampler(Sampler):
    """Every token goes through llama.cpp's samplers once and in order, as it would without a draft.

    With `repeatable`, their choice stands, so a seed gives what it gives in the stock class.
    Otherwise they give the distribution, and speculative sampling accepts more of the draft.
    """

    def __init__(
        self,
        model: Model,
        sampling: Sampling,
        grammar: Grammar | str | None = None,
        *,
        repeatable: bool,
        said: Sequence[int] = (),
        process: Callable[[np.ndarray], np.ndarray] | None = None,
        seed: int | None = None,
    ) -> None:
        """A `grammar` may be GBNF. The penalties count the end of what was `said` before."""
        temperature = sampling.temperature
        super().__init__(1 if temperature < 0 else temperature, seed, sampling.min_p)
        # Mirostat learns from its own choice.
        self.draws &= not (repeatable or sampling.mirostat)
        if isinstance(grammar, str):
            grammar = gbnf_grammar(grammar) or grammar
        self._constraint = Constraint(grammar, model) if isinstance(grammar, Grammar) else None
        gbnf = grammar if isinstance(grammar, str) else None  # Only llama.cpp can read this one.
        is_bare = self.greedy and sampling.penalties == (1, 0, 0) and gbnf is None
        self._chain = None if is_bare else Chain(model, sampling, gbnf, said)
        self._process = process
        self._biased = list(sampling.biases)
        self._biases = np.array(list(sampling.biases.values()), np.float32)
        is_free = grammar is None and not (process or self._biased)
        self.best_tokens = sampling.best_tokens * is_free
        self.best_tokens += len(model.suppressed) * bool(self.best_tokens)
        self._allowed: np.ndarray | None = None  # after the guesses that it last looked at

    def look_ahead(self, guesses: list[int]) -> list[int] | None:
        if not self._constraint:
            return None
        allowed = self._allowed = self._constraint.mask(guesses)
        count = np.count_nonzero(allowed)
        if count == np.count_nonzero(allowed[self._constraint.ends]):
            return []
        return [int(allowed.argmax())] if count == 1 else None

    def allows(self, token: int) -> bool:
        return self._allowed is None or bool(self._allowed[token])

    def guess(self, logits: np.ndarray, tokens: np.ndarray | None = None) -> Guess | None:
        if (allowed := self._allowed) is not None:
            logits = _masked(logits, allowed[: len(logits)] if tokens is None else allowed[tokens])
        return super().guess(logits, tokens)

    def choose(self, logits: np.ndarray, draw: Draw | None) -> int:
        if self._process:
            logits = self._process(logits.copy())
        if self._biased:
            logits = logits.copy()
            logits[self._biased] += self._biases
        if not self._constraint:
            return self._chosen(logits, draw)
        logits = _masked(logits, self._constraint.mask())
        if logits[token := self._chosen(logits, draw)] == -np.inf:
            raise BadValue(NO_TOKEN)
        self._constraint.accept(token)
        return token

    def choose_among(self, tokens: np.ndarray, logits: np.ndarray, draw: Draw | None) -> int:
        if not self._chain:
            return super().choose_among(tokens, logits, draw)
        if self.greedy:  # It takes the first of equals.
            logits, tokens = logits[order := tokens.argsort()], tokens[order]
        return self._chosen(logits, draw, tokens)

    def _chosen(self, logits: np.ndarray, draw: Draw | None, ids: np.ndarray | None = None) -> int:
        if not self._chain:
            return int(np.argmax(logits))
        token, candidates = self._chain.apply(logits, ids)
        if draw:
            token = self._correct(draw, candidates["id"], candidates["p"])
        self._chain.accept(token)
        return token


def _masked(logits: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    return np.where(allowed, logits, np.float32(-np.inf))
