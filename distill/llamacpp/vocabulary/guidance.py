"""Gives llguidance a model's vocabulary."""

from weakref import WeakKeyDictionary, proxy

from llguidance import LLTokenizer, TokenizerWrapper

from distill.llamacpp.model import Model
from distill.llamacpp.vocabulary.token_bytes import TokenBytes

_made: WeakKeyDictionary[Model, LLTokenizer] = WeakKeyDictionary()


class _Vocabulary:
    """llguidance tokenises what a grammar forces, which must pass our guards like any text."""

    bos_token_id = None

    def __init__(self, model: Model) -> None:
        self._bytes = TokenBytes(proxy(model))
        self.tokens = self._bytes.pieces
        self.eos_token_id = min(model.end_tokens, default=0)
        marks = (t for t in model.added_tokens if self.tokens[t][:1] + self.tokens[t][-1:] == b"<>")
        self.special_token_ids = sorted({*model.control_tokens, *marks})

    def __call__(self, data: bytes) -> list[int]:
        return self._bytes.encode(data)


def guidance_tokenizer(model: Model) -> LLTokenizer:
    """It takes about a second the first time, and is valid for as long as `model` is."""
    if model not in _made:
        model.tokenize("")  # This raises where llama.cpp's tokenizer would abort.
        wrapped = TokenizerWrapper(_Vocabulary(model))
        _made[model] = LLTokenizer(wrapped, eos_token=sorted(model.end_tokens) or [0])
    return _made[model]
