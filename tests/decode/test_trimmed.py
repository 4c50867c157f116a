import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distill
from distill.decode.drafters.trimmed import open_trimmed
from distill.eval import audition
from distill.llamacpp import Model
from distill.llamacpp.contexts.passes import alone
from distill.llamacpp.model import HEAD_TOKENS
from distill.planner import quant_options
from tests import tiny


@pytest.fixture(scope="module", params=["llama", "qwen3", "falcon-40b", "gpt2", "granite"])
def trimmed(request, folder_of, tmp_path_factory):
    folder, path = folder_of(request.param), tmp_path_factory.mktemp("trimmed") / "draft.gguf"
    distill.export_gguf(folder, path, quant="F32", head_tokens=128)
    return folder, path, open_trimmed(Model(path, vocab_only=True), 64, 1, 1, None)[0]


def test_stock_llama_cpp_still_gets_the_whole_model(trimmed):
    folder, path, context = trimmed
    assert tiny.error(tiny.llamacpp_logits(path), tiny.transformers_logits(folder)) < 0.01
    assert distill.check_draft(folder, path)["compatible"]
    assert not distill.check_draft(folder, context.slot.model.file.parts[0])["compatible"]


MOVES = st.tuples(st.integers(0, 20), st.integers(0, 9), st.integers(1, 12))


@given(st.lists(MOVES, min_size=1, max_size=4))
def test_it_scores_common_tokens_and_those_seen_so_far(trimmed, moves):
    _, path, context = trimmed
    context.slot.rewind(0)
    for number, (kept, read, fed) in enumerate(moves):
        context.slot.rewind(kept)
        alone(context.read(tiny.TOKENS[-read - 1 : -1], 0))
        logits = alone(context.read(tiny.TOKENS[number * 11 :][:fed], fed)).logits
    text, common = context.slot.tokens, context_tokens(path)
    for row, expected in enumerate(tiny.llamacpp_logits(path, text)[-fed:]):
        scored = sorted({*common, *text[: len(text) - fed + row + 1]})
        assert np.flatnonzero(np.isfinite(logits[row])).tolist() == scored
        assert tiny.error(logits[row, scored], expected[scored]) < 0.02


def context_tokens(path):
    return Model(path, vocab_only=True).file.get(HEAD_TOKENS)


def test_the_output_is_the_targets(trimmed, few_prompts):
    _, path, _ = trimmed
    report = distill.evaluate(path, [path], prompts=few_prompts, max_tokens=24, draft_max=2)
    assert report["drafts"][0]["identical"] == 1 and report["drafts"][0]["agreement"] > 0.1


def test_a_run_keeps_the_quantisation_that_should_be_fastest(folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr(quant_options, "_HEAD_TOKENS", 256)
    timing = audition.time_steps

    def last_is_cheap(context, drafters):
        costs = [9] * (len(drafters) - 1) + [0]
        return type(timing(context, drafters))(1, [1] * 16, costs)

    monkeypatch.setattr(audition, "time_steps", last_is_cheap)
    options = {"size": "70%", "tokens": "3k", "until": "export"}
    export = distill.run(folder_of(), out=tmp_path, **options)["run"]["stages"]["export"]
    assert (export["body"], export["head"], export["head_tokens"]) == ("Q4_0", "Q8_0", 256)
    assert export["rounded"] and [row["body"] for row in export["tried"]] == ["Q8_0", "Q4_0"]
    assert export["types"].keys() <= {"Q4_0", "Q5_0", "Q8_0"}
    assert len(context_tokens(tmp_path / "draft.gguf")) == 256
