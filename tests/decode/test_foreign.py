"""Between two vocabularies: translating as it decodes, and transplanting for good."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

import distill
from distill.decode.drafters.translation import Translation
from distill.decode.sampling import Sampler
from distill.engine.drafting import drafters_for
from distill.export.cached import as_gguf
from distill.export.tokenizer import tokenizer_of
from distill.export.transplant import Transplant
from distill.llamacpp import Model, open_slot
from distill.llamacpp.contexts.passes import alone
from distill.llamacpp.vocabulary.token_bytes import TokenBytes
from distill.train import checkpoint
from tests import tiny


@pytest.fixture(scope="module")
def real(pretrained):
    return [TokenBytes(tokenizer_of(pretrained(name))) for name in ("smollm2-135m", "distilgpt2")]


@pytest.fixture(scope="module")
def small(gguf_of):
    return [TokenBytes(Model(gguf_of(foreign=foreign))) for foreign in (False, True)]


def spelt(spelling, tokens):
    return b"".join(spelling.pieces[token] for token in tokens if token not in spelling.control)


@given(st.data())
def test_any_tokens_keep_their_bytes_however_the_context_got_there(small, data):
    """Random tokens split characters and hold special ones."""
    translation, context = Translation(*small), []
    for _ in range(6):
        kept, before = data.draw(st.integers(0, len(context))), list(translation.tokens)
        context = context[:kept] + data.draw(st.lists(st.integers(0, 511), max_size=40))
        unchanged = translation.follow(context, data.draw(st.integers(0, kept)))
        (fresh := Translation(*small)).follow(context, 0)
        assert translation.tokens == fresh.tokens
        assert translation.tokens[:unchanged] == before[:unchanged]
        assert spelt(small[1], translation.tokens) == spelt(small[0], context)


def test_the_draft_reads_its_own_tokenizers_tokens(real, pretrained):
    text = "In 1984,  they'd paid $12,345 for café crème — 東京 🙂.\n\ndef f(x):\n    return x"
    (translation := Translation(*real)).follow(real[0].model.tokenize(f"<|im_start|>{text}"), 0)
    own = Tokenizer.from_file(str(pretrained("distilgpt2") / "tokenizer.json"))
    assert translation.tokens == own.encode(text).ids


@pytest.mark.parametrize(
    ("text", "following"),
    [
        ("The United States of", " America"),
        ("In 1984, 1984, 1984, 1984, 19", "8"),  # inside one token of the draft
        ("🙂 🙂 🙂 🙂 🙂 🙂 🙂", " 🙂"),
        ("東京東京東京東京東京東京", "東京東京"),  # through parts of characters
    ],
)
def test_guesses_cross_token_boundaries(real, pretrained, text, following):
    target = open_slot(model := Model(as_gguf(pretrained("smollm2-135m"))), 128, 2)
    drafter = drafters_for(Model(as_gguf(pretrained("distilgpt2"))), [target], 2)[0]
    context, expected = model.tokenize(text), model.tokenize(text + following)
    while len(context) < len(expected):
        context.append(alone(drafter.guess(context, Sampler(0, 0))).token)
    assert context == expected


def test_a_guess_is_the_same_whatever_was_guessed_before(gguf_of):
    target = open_slot(model := Model(gguf_of()), 128, 1)
    draft = Model(gguf_of(foreign=True))
    used = drafters_for(draft, [target], 1)[0]
    text, rng = model.tokenize(tiny.TEXT)[:40], np.random.default_rng(0)
    for length in 20 + rng.integers(-1, 3, 24).cumsum():
        context = [*text[:length], *rng.integers(300, 500, rng.integers(2)).tolist()]
        used.align(context, 0)
        drafters = used, drafters_for(draft, [target], 1)[0]
        warm, fresh = (own.distributions(context, 1, Sampler(1, 0)) for own in drafters)
        assert np.allclose(warm, fresh, atol=1e-3)


def test_shared_tokens_are_copied_and_the_rest_built_from_pieces(small):
    (target, draft), table = small, np.eye(512, dtype=np.float32)
    transplant = Transplant(target.model, draft.model)
    read, written = transplant.embedding(table), transplant.head(table)
    assert 100 < (transplant.rows < 0).sum() < 250
    for token in set(range(512)) - target.control:
        pieces = draft.encode(text := target.pieces[token])
        if text in draft.ids:
            assert read[token, draft.ids[text]] == written[token, draft.ids[text]] == 1
        else:
            assert {*np.flatnonzero(read[token])} == {*pieces}
            assert read[token, pieces[-1]] >= 0.5 <= written[token, pieces[0]]
    assert np.allclose(written.sum(1), 1)  # so a shift of all logits stays a shift


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_transplant_is_accepted_and_healed(folder_of, gguf_of, tmp_path, kind):
    small, fixed = folder_of(kind, foreign=True, **{"num_hidden_layers": 2}), tmp_path / "t.gguf"
    assert not distill.check_draft(gguf_of(), small)["compatible"]
    distill.export_gguf(small, fixed, match=gguf_of(), quant="F32")
    assert distill.check_draft(gguf_of(), fixed)["compatible"]
    rows = Transplant(Model(gguf_of()), tokenizer_of(small)).rows
    shared = np.flatnonzero(rows >= 0)
    before = tiny.transformers_logits(small, rows[shared[5:45]].tolist())[:, rows[shared]]
    assert tiny.error(tiny.llamacpp_logits(fixed, shared[5:45].tolist())[:, shared], before) < 0.01

    student, out = fixed if kind == "gpt2" else small, tmp_path / "run"
    run = distill.run(gguf_of(), student=student, tokens="3k", out=out, until="train")["run"]
    assert (
        tiny.error(tiny.transformers_logits(out / "untrained"), tiny.llamacpp_logits(fixed)) < 0.01
    )
    assert run["stages"]["train"]["curve"][-1]["kl"] < run["stages"]["train"]["curve"][0]["kl"]
    trained = checkpoint.load(out / "checkpoint.safetensors", set())[1]("weights")
    assert any(".0." in name for name in trained)  # Unlike aligning, healing trains every layer.
