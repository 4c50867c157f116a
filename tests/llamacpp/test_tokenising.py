"""No run of characters ends the process, under any pre-tokenizer that llama.cpp has."""

import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llama_cpp
import pytest
from gguf import GGUFValue, GGUFValueType

import distill
from distill.export.tokenizer import load_vocabulary, vocabulary_keys
from distill.llamacpp.vocabulary.tokenising import LONGEST_RUN, LONGEST_SLOW_RUN
from tests import odd, upstream

KINDS = ["acgt", "ACGT", "aB", "ab ", "0189", " ", " \n\t", "!.,-_", "猫語", "e\u0301", "🎉"]
FATAL = 30_000  # characters, for a stack of 8 MiB


def pre_tokenizers():
    """Gives a name for each kind in llama.cpp's source."""
    if not upstream.SOURCE:
        return ["gpt-4o", "tekken", "deepseek-v3", "falcon"]
    source = Path(upstream.SOURCE, "src/llama-vocab.cpp").read_text()
    found = re.findall(r'tokenizer_pre == "([^"]+)"[^{;]*\{[^}]*?pre_type = (\w+)', source)
    assert len(found) > 50
    return sorted({kind: name for name, kind in reversed(found)}.values())


@pytest.mark.parametrize("name", pre_tokenizers())
def test_a_long_run_is_tokenised_or_refused(gguf_of, name):
    keys = vocabulary_keys(gguf_of())
    model = load_vocabulary(keys | {"tokenizer.ggml.pre": GGUFValue(name, GGUFValueType.STRING)})
    rng, taken = random.Random(name), 0
    for kind in KINDS:
        text = "".join(rng.choices(kind, k=rng.randrange(FATAL, FATAL + 5000)))
        try:
            taken += bool(model.tokenize(f"Say {text}1x"))
        except distill.DistillError as error:
            assert name == "whitespace" or f"can take {LONGEST_SLOW_RUN:,}" in str(error)
    assert taken >= len(KINDS) - 2 or name == "whitespace"


@pytest.fixture(scope="module")
def llama(gguf_of, tmp_path_factory):
    path = tmp_path_factory.mktemp("pre") / "m.gguf"
    odd.rewritten(gguf_of(), path, keys={"tokenizer.ggml.pre": "gpt-4o"})
    return distill.Llama(path, verbose=False)


def test_the_longest_run_is_exact_on_any_thread_and_a_longer_one_is_refused(llama):
    text = ("ab" * LONGEST_RUN)[:LONGEST_RUN].encode()
    with ThreadPoolExecutor(1) as thread:
        assert llama.detokenize(thread.submit(llama.tokenize, text).result()) == text
    with pytest.raises(ValueError, match="Break them up"):
        llama.tokenize(text + b"a")
    assert llama.tokenize(b"Many words, " * 30_000)


def test_a_run_that_a_grammar_forces_is_safe_too(llama):
    grammar = llama_cpp.LlamaGrammar.from_string(f'root ::= "{"q" * 50}"{{1000}}')
    assert llama("Say", grammar=grammar, max_tokens=2)["choices"][0]["text"] == "qq"
