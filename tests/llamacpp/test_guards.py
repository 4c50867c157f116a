"""Whatever would make llama.cpp abort the process is an exception instead."""

import random

import pytest
from gguf import GGUFValue, GGUFValueType

from distill import DistillError
from distill.export.tokenizer import load_vocabulary, vocabulary_keys
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import Model, open_slot
from tests import odd, tiny
from tests.markov import feed_tree


@pytest.mark.parametrize(
    "misuse",
    [
        lambda context: context.feed([512]),
        lambda context: context.feed([-1]),
        lambda context: context.feed([5] * 513),
        lambda context: context.feed([5], 2),
        lambda context: feed_tree(context, [5] * 18, [-1] + [0] * 17),
        lambda context: feed_tree(context, [5, 6], [-1, 1]),
        lambda context: context.context.run([]),
    ],
)
def test_misuse_raises_and_leaves_the_context_usable(gguf_of, misuse):
    context = open_slot(Model(gguf_of("gpt2")), 4096, 1)
    with pytest.raises(ValueError):
        misuse(context)
    assert context.feed([5]).shape == (1, 512)


def test_more_tokens_than_a_batch_holds(folder_of, gguf_of):
    tokens, long = tiny.TOKENS * 12, {"max_position_embeddings": 1024}
    logits = open_slot(Model(gguf_of(**long)), 1024, 1).feed(tokens, 100)
    assert tiny.error(logits, tiny.transformers_logits(folder_of(**long), tokens)[-100:]) < 0.01


def test_vocabularies_that_llamacpp_cannot_take(gguf_of):
    keys = vocabulary_keys(gguf_of())
    doubled = GGUFValue([*keys["tokenizer.ggml.tokens"].value[:-1], "a"], GGUFValueType.ARRAY)
    with pytest.raises(DistillError, match="duplicate tokens"):
        load_vocabulary(keys | {"tokenizer.ggml.tokens": doubled})
    sentencepiece = {"tokenizer.ggml.model": GGUFValue("llama", GGUFValueType.STRING)}
    with pytest.raises(DistillError, match="without byte tokens"):
        load_vocabulary(keys | sentencepiece).tokenize("🙂")


def test_a_file_cut_anywhere_is_refused(gguf_of, tmp_path):
    data, rng = gguf_of().read_bytes(), random.Random(0)
    for length in [0, 5, len(data) - 64, *(rng.randrange(20_000) for _ in range(30))]:
        (path := tmp_path / f"{length}.gguf").write_bytes(data[:length])
        with pytest.raises(DistillError, match="cut short"):
            GGUFFile(path)


def test_a_file_without_a_tokenizer_is_refused(gguf_of, tmp_path):
    keys = {"tokenizer.ggml.model": "none", "vocab_size": 512}
    blank = odd.rewritten(gguf_of(), tmp_path / "blank.gguf", keys=keys)
    assert Model(blank).vocabulary.kind == "none"
    with pytest.raises(DistillError, match="has no tokenizer"):
        Model(blank).tokenize("a")
