"""A request's answer is the same alone and in company, with every kind of draft."""

import json
from collections import Counter

import llama_cpp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distill.decode.chain_sampler import ChainSampler
from distill.decode.grammars import json_grammar
from distill.decode.sampling import Sampler
from distill.engine.events import End, Token
from distill.engine.request import Request
from distill.llamacpp import Model, kernel, open_slot
from distill.llamacpp.chain import Sampling
from tests.engines import assert_greedy, greedy, opened, run, text
from tests.markov import make_eager

LENGTHS = [7, 90, 33, 150, 20, 61]


def test_greedy_answers_are_the_targets_while_the_cache_overflows(pair):
    engine = opened(*pair, parallel=4, context=400, part=32, cached_bytes=1 << 20)
    make_eager(engine.drafting)
    asked = zip(LENGTHS, [None, 3, None, 0, 12, None], strict=True)
    sequences = run(engine, *(greedy(text(n, n), 110, draft_max=most) for n, most in asked))
    judge = open_slot(Model(pair[0]), 400, 1)
    for sequence in sequences:
        assert len(sequence.answer) == 110
        assert_greedy(judge, sequence.request.prompt, sequence.answer)


def test_a_draft_guesses_as_it_does_alone_and_shares_its_passes(pair, monkeypatch):
    """A wrong slot or state would leave the answers right, and only slower."""
    passes, process = Counter(), llama_cpp.llama_process
    monkeypatch.setattr(llama_cpp, "llama_process", lambda *a: passes.update(a[:1]) or process(*a))

    def counts(parallel):
        engine = opened(*pair, parallel=parallel, context=1024)
        passes.clear()
        requests = [greedy(text(n, n), 40, draft_max=3) for n in LENGTHS[:4]]
        sequences = run(engine, *requests)
        return [s.counts.accepted for s in sequences], passes.total(), len(passes)

    (alone, one_by_one, contexts), (together, shared, _) = counts(1), counts(4)
    assert together == pytest.approx(alone, abs=2)
    assert shared < 0.62 * one_by_one, contexts


@pytest.mark.skipif(not kernel.suitable(), reason="there is no kernel for this CPU")
@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(1, 200), st.integers(1, 60)), min_size=2, max_size=7))
def test_on_the_kernel_the_logits_are_the_same_bits(gguf_of, asked):
    target = gguf_of(quant="Q8_0")

    def logits(engine, numbers):
        rows = {engine.submit(greedy(text(n, asked[n][0]), asked[n][1])): [] for n in numbers}
        while not engine.is_idle:
            for sequence, event in engine.step():
                rows[sequence] += [event.logits.tobytes()] if isinstance(event, Token) else []
        return list(rows.values())

    company = opened(target, gguf_of(quant="Q4_0"), parallel=4, context=300, part=32)
    make_eager(company.drafting)
    numbers = range(len(asked))
    assert logits(company, numbers) == logits(opened(target), numbers)


def test_a_short_request_passes_a_long_answer_and_a_long_prompt(gguf_of):
    engine = opened(gguf_of(), parallel=4, context=1024, part=32)
    answer, prompt = (engine.submit(greedy(text(0, n), 200)) for n in (5, 400))
    for _ in range(3):
        list(engine.step())
    short, written = engine.submit(greedy(text(1, 9), 2)), answer.length
    events = [(sequence, type(event)) for sequence, event in engine.step()]
    assert events[0] == (short, Token) and events[-1] == (short, End)
    assert answer.length == written + 1 and len(prompt.slot.tokens) == 4 * 32


def test_one_requests_fault_or_cancelling_is_its_own(gguf_of):
    class Faulty(Sampler):
        def __init__(self, method, after):
            super().__init__(0, 0)
            left, usual = iter(range(after, -1, -1)), getattr(self, method)
            setattr(self, method, lambda *given: 1 / next(left) and usual(*given))

    engine = opened(gguf_of(), gguf_of(), parallel=4)
    faulty = [Request(text(1, 9), Faulty(name, 5), 30, draft_max=2) for name in ("choose", "guess")]
    requests = *faulty, greedy(text(2, 9), 30, draft_max=2), greedy(text(3, 9), 30, draft_max=2)
    *failing, cancelled, sound = map(engine.submit, requests)
    ends = {}
    while not engine.is_idle:
        for sequence, event in engine.step():
            assert not (sequence is cancelled and len(cancelled.answer) > 6)
            ends |= {sequence: event} if isinstance(event, End) else {}
            if len(cancelled.answer) == 6:
                engine.cancel(cancelled)
    assert [type(ends[sequence].error) for sequence in failing] == [ZeroDivisionError] * 2
    assert cancelled not in ends and ends[sound].reason == "length"
    assert_greedy(open_slot(Model(gguf_of()), 64, 1), sound.request.prompt, sound.answer)


def test_each_follows_its_own_schema_and_seed(gguf_of):
    def requests(model):
        for low in (10, 50, 90):
            schema = {"type": "array", "items": {"type": "integer", "minimum": low}}
            schema["items"]["maximum"] = low + 5
            grammar = json_grammar(schema | {"minItems": 6, "maxItems": 6})
            sampler = ChainSampler(model, Sampling(1, seed=low), grammar, repeatable=True)
            yield Request(text(low, 9), sampler, 99, model.end_tokens, is_seeded=True)

    engines = (opened(gguf_of(), gguf_of(seed=1), parallel=n) for n in (1, 3))
    alone, together = (
        [e.context.model.text(s.answer[:-1]) for s in run(e, *requests(e.context.model))]
        for e in engines
    )
    assert alone == together
    assert [{n // 10 for n in json.loads(answer)} for answer in together] == [{1}, {5}, {9}]


def test_a_head_reads_a_long_prompt_without_the_target_keeping_its_states(converted, monkeypatch):
    def accepted(kept):
        monkeypatch.setattr("distill.commands.opening.KEPT_STATES", kept)
        engine = opened(converted / "qwen3.gguf", converted / "specforge.gguf", part=32)
        (sequence,) = run(engine, greedy(text(0, 400), 60, draft_max=3))
        return sequence.counts.accepted, engine.prefixes._idle[0].states.bytes

    (few, small), (every, large) = accepted(64), accepted(512)
    assert few == every > 0 and small < large / 6
