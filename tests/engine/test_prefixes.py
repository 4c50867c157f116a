"""Conversations that take turns get the answers that they would get alone, and read little."""

import pytest

from distill.llamacpp import Model, open_slot
from tests import odd
from tests.engines import assert_greedy, greedy, opened, run, text

PROMPTS = [text(seed, 100) for seed in range(3)]


def answer(engine, prompt, length=12, **fields):
    (sequence,) = run(engine, greedy(prompt, length, draft_max=2, **fields))
    return sequence.answer, sequence.counts.accepted, sequence.counts.prompt_tokens


@pytest.mark.parametrize("parallel", [1, 2, 4])
@pytest.mark.parametrize(
    "target, draft", [("qwen3", "specforge.gguf"), ("qwen35", "mtp"), ("gemma4", "assistant.gguf")]
)
def test_a_restored_cache_goes_on_as_it_would_have(converted, target, draft, parallel):
    pair = converted / f"{target}.gguf", draft if draft == "mtp" else converted / draft
    engine = opened(*pair, parallel=parallel, cached_bytes=1 << 30)
    later = [prompt + answer(engine, prompt)[0] + [7, 8] for prompt in PROMPTS]
    for prompt in later:
        *found, read = answer(engine, prompt)
        assert found == list(answer(opened(*pair, parallel=parallel), prompt)[:2]) and read < 32


def test_the_oldest_makes_room_within_the_limit(gguf_of):
    engine = opened(gguf_of(), cached_bytes=1 << 30)
    for prompt in PROMPTS[:2]:
        answer(engine, prompt)
    most = round(1.5 * engine.prefixes.bytes)
    engine, read = opened(gguf_of(), cached_bytes=most), []
    for prompt in [*PROMPTS, PROMPTS[1], PROMPTS[0]]:
        read.append(answer(engine, prompt)[2])
        assert engine.prefixes.bytes <= most
    assert read[-2:] == [1, 100]


@pytest.mark.parametrize("kind", ["qwen3", "qwen35", "mamba"])
def test_choices_of_one_prompt_read_it_once(converted, kind):
    engine = opened(converted / f"{kind}.gguf", "lookup", parallel=4, context=1024, part=64)
    sequences = run(engine, *(greedy(text(0, 150), 20) for _ in range(4)))
    first, *others = (sequence.counts for sequence in sequences)
    assert first.prompt_tokens == 150 and max(c.prompt_tokens for c in others) <= 16
    assert len({tuple(sequence.answer) for sequence in sequences}) == 1


def test_a_running_request_lends_its_prompt_only_within_its_scope(gguf_of):
    engine = opened(gguf_of(), parallel=4, context=1024)
    requests = [greedy(text(0, 150), 20, scope=scope) for scope in "aba"]
    assert [s.counts.reused_tokens for s in run(engine, *requests)] == [0, 0, 149]


def test_a_window_is_all_that_is_kept_and_a_turn_can_still_go_back(gguf_of, tmp_path):
    path = odd.sliding(gguf_of(max_position_embeddings=4096), tmp_path / "m.gguf")
    engine, prompt = opened(path, "lookup", context=4096, parallel=2), text(0, 900)
    assert engine.context.window == 8
    written, *_ = answer(engine, prompt, 900)
    assert_greedy(judge := open_slot(Model(path), 4096, 1), prompt, written)
    assert not judge.context.window
    written, *_, read = answer(engine, [*prompt, 7, 8])  # as when a template drops the thinking
    assert_greedy(judge, [*prompt, 7, 8], written)
    assert read <= 18
