"""Gives llguidance a model's vocabulary."""

import warnings
from weakref import WeakKeyDictionary

import llama_cpp
from llguidance import LLTokenizer
from llguidance.llamacpp import lltokenizer_from_vocab

from distill.llamacpp.model import Model

_made: WeakKeyDictionary[Model, LLTokenizer] = WeakKeyDictionary()


def guidance_tokenizer(model: Model) -> LLTokenizer:
    """It takes about a second the first time, and is valid for as long as `model` is."""
    if model not in _made:
        model.tokenize("")  # This raises where llama.cpp's tokenizer would abort.
        vocab = llama_cpp.llama_model_get_vocab(model.handle)
        assert vocab
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            _made[model] = lltokenizer_from_vocab(vocab, eos_token=sorted(model.end_tokens) or [0])
    return _made[model]
