"""Applies llama.cpp's samplers to a row of logits."""

import ctypes
from collections.abc import Sequence
from typing import Any

import llama_cpp
import numpy as np

from distill.util.errors import BadValue

NO_TOKEN = "no token is allowed next. Loosen the grammar or the logit bias."

_CANDIDATE = np.dtype([("id", np.intc), ("logit", np.single), ("p", np.single)])


class Chain:
    """`sampler` is llama-cpp-python's owner of a chain that ends in choosing a token."""

    def __init__(self, sampler: Any, vocab_size: int) -> None:
        self._owner = sampler
        self._handle = sampler.sampler
        self._ids = np.arange(vocab_size, dtype=np.intc)
        self._candidates = np.zeros(vocab_size, _CANDIDATE)
        self._address = self._candidates.ctypes.data_as(llama_cpp.llama_token_data_p)

    def apply(self, logits: np.ndarray) -> tuple[int, np.ndarray]:
        """Gives its choice, and the candidates that it was left with."""
        self._candidates["id"] = self._ids
        self._candidates["logit"] = logits
        array: Any = llama_cpp.llama_token_data_array(self._address, len(logits), -1, False)
        llama_cpp.llama_sampler_apply(self._handle, ctypes.byref(array))
        if ctypes.addressof(array.data.contents) != self._candidates.ctypes.data:
            ctypes.memmove(self._address, array.data, array.size * _CANDIDATE.itemsize)
        left = self._candidates[: array.size]
        # A grammar aborts the process when it is handed a token that it had ruled out.
        if not (0 <= array.selected < array.size and left["logit"][array.selected] > -np.inf):
            raise BadValue(NO_TOKEN)
        return int(left["id"][array.selected]), left

    def penalise(self, tokens: Sequence[int]) -> None:
        """Counts these as already said. The penalties come first in the chain."""
        penalties = llama_cpp.llama_sampler_chain_get(self._handle, 0)
        for token in tokens:
            llama_cpp.llama_sampler_accept(penalties, token)

    def accept(self, token: int) -> None:
        llama_cpp.llama_sampler_accept(self._handle, token)
