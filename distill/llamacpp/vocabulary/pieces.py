"""Spells tokens, and asks llama.cpp for each only once."""

import ctypes
from collections.abc import Iterable

import llama_cpp


class Pieces(dict[int, bytes]):
    """An unknown token has no bytes. Nor has a control token, unless they are `special`."""

    def __init__(self, vocab: llama_cpp.llama_vocab_p, *, special: bool) -> None:
        self._vocab = vocab
        self._size = llama_cpp.llama_vocab_n_tokens(vocab)
        self._special = special

    def __missing__(self, token: int) -> bytes:
        if not 0 <= token < self._size:
            return b""
        size = -self._spell(token, ctypes.create_string_buffer(0))
        self._spell(token, buffer := ctypes.create_string_buffer(size))
        self[token] = buffer.raw
        return self[token]

    def joined(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self.__getitem__, tokens))

    def _spell(self, token: int, buffer: "ctypes.Array[ctypes.c_char]") -> int:
        return llama_cpp.llama_token_to_piece(
            self._vocab, token, buffer, len(buffer), 0, self._special
        )
