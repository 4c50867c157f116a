"""Applies llama.cpp's samplers to a row of logits, in llama-cpp-python's order."""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import llama_cpp
import numpy as np

from distill.llamacpp.bindings.library import own
from distill.llamacpp.model import Model
from distill.util.errors import BadValue

NO_TOKEN = "no token is allowed next. Loosen the grammar or the logit bias."

_CANDIDATE = np.dtype([("id", np.intc), ("logit", np.single), ("p", np.single)])
_MIROSTAT_TOKENS = 100
_INFILL_TOKENS = 256


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # Below 0, it draws from the model's own distribution.
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    typical_p: float = 1.0
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repeat_last_n: int = 64
    infill: bool = False  # It merges tokens that start alike, and ends where it is unsure.
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    seed: int = llama_cpp.LLAMA_DEFAULT_SEED  # This one stands for any.
    biases: Mapping[int, float] = field(default_factory=dict)

    @property
    def penalties(self) -> tuple[float, float, float]:
        return self.repeat_penalty, self.frequency_penalty, self.presence_penalty

    @property
    def best_tokens(self) -> int:
        """Says among how many of the model's best tokens its choice must lie, or 0 for all."""
        repeat, *others = self.penalties
        raises = repeat < 1 or min(others) < 0 or self.repeat_last_n < 0
        draws_any = self.temperature < 0 or self.mirostat or self.top_k <= 0
        if raises or (self.temperature and draws_any):
            return 0
        lowered = self.repeat_last_n * (self.penalties != (1, 0, 0))
        return lowered + (self.top_k if self.temperature else 1)


class Chain:
    """It follows any `gbnf`. The penalties count the end of what was `said` before."""

    def __init__(
        self, model: Model, sampling: Sampling, gbnf: str | None, said: Sequence[int]
    ) -> None:
        self._model = model  # A grammar reads its vocabulary.
        params = llama_cpp.llama_sampler_chain_default_params()
        self._handle = llama_cpp.llama_sampler_chain_init(params)
        own(self, llama_cpp.llama_sampler_free, self._handle)
        last = sampling.repeat_last_n
        self._add(
            llama_cpp.llama_sampler_init_penalties(model.vocab_size, last, *sampling.penalties)
        )
        for token in said[max(len(said) - last, 0) :]:
            self.accept(token)
        if gbnf is not None:
            vocab = llama_cpp.llama_model_get_vocab(model.handle)
            assert vocab
            if not (grammar := llama_cpp.llama_sampler_init_grammar(vocab, gbnf.encode(), b"root")):
                raise BadValue("llama.cpp can't parse the grammar. Give GBNF with a root rule.")
            self._add(grammar)
        for sampler in _choosers(sampling, model):
            self._add(sampler)
        self._ids = np.arange(model.vocab_size, dtype=np.intc)
        self._candidates = np.zeros(model.vocab_size, _CANDIDATE)
        self._tokens, self._logits = self._candidates["id"], self._candidates["logit"]
        self._address = self._candidates.ctypes.data_as(llama_cpp.llama_token_data_p)

    def apply(self, logits: np.ndarray, tokens: np.ndarray | None) -> tuple[int, np.ndarray]:
        """Chooses among `tokens`, or all. Also gives the candidates that it was left with."""
        self._tokens[: len(logits)] = self._ids if tokens is None else tokens
        self._logits[: len(logits)] = logits
        array: Any = llama_cpp.llama_token_data_array(self._address, len(logits), -1, False)
        llama_cpp.llama_sampler_apply(self._handle, ctypes.byref(array))
        if ctypes.addressof(array.data.contents) != ctypes.addressof(self._address.contents):
            ctypes.memmove(self._address, array.data, array.size * _CANDIDATE.itemsize)
        # A grammar aborts the process when it is handed a token that it had ruled out.
        if not (0 <= array.selected < array.size and self._logits[array.selected] > -np.inf):
            raise BadValue(NO_TOKEN)
        return int(self._tokens[array.selected]), self._candidates[: array.size]

    def accept(self, token: int) -> None:
        llama_cpp.llama_sampler_accept(self._handle, token)

    def _add(self, sampler: Any) -> None:
        llama_cpp.llama_sampler_chain_add(self._handle, sampler)


def _choosers(sampling: Sampling, model: Model) -> Iterator[Any]:
    seed, vocab_size = sampling.seed, model.vocab_size
    mirostat = seed, sampling.mirostat_tau, sampling.mirostat_eta
    if sampling.temperature < 0:
        yield llama_cpp.llama_sampler_init_dist(seed)
    elif sampling.temperature == 0:
        yield llama_cpp.llama_sampler_init_greedy()
    elif sampling.mirostat == 1:
        yield llama_cpp.llama_sampler_init_mirostat(vocab_size, *mirostat, _MIROSTAT_TOKENS)
    elif sampling.mirostat == 2:
        yield llama_cpp.llama_sampler_init_mirostat_v2(*mirostat)
    else:
        yield llama_cpp.llama_sampler_init_top_k(sampling.top_k)
        yield llama_cpp.llama_sampler_init_typical(sampling.typical_p, 1)
        yield llama_cpp.llama_sampler_init_top_p(sampling.top_p, 1)
        yield llama_cpp.llama_sampler_init_min_p(sampling.min_p, 1)
        if sampling.infill:  # It compares every pair of tokens.
            yield llama_cpp.llama_sampler_init_top_k(_INFILL_TOKENS)
            yield llama_cpp.llama_sampler_init_infill(llama_cpp.llama_model_get_vocab(model.handle))
        yield llama_cpp.llama_sampler_init_temp(sampling.temperature)
        yield llama_cpp.llama_sampler_init_dist(seed)
