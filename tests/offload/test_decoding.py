"""Every kind of draft keeps the target's output, with either of them on a GPU, or both."""

from itertools import islice

import llama_cpp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax

import distill
from distill.decode.chain_sampler import ChainSampler
from distill.decode.drafters.lookup import LookupDrafter
from distill.decode.drafters.model import ModelDrafter
from distill.decode.sampling import Sampler
from distill.engine.drafting import Drafting
from distill.engine.engine import Engine
from distill.engine.request import Request
from distill.engine.widths import widest_of
from distill.eval.race import answer
from distill.llamacpp import Model, kernel, open_slot
from distill.llamacpp.chain import Sampling
from distill.llamacpp.contexts.draft import open_draft
from distill.llamacpp.contexts.passes import alone
from distill.llamacpp.devices.gpus import gpus
from distill.llamacpp.devices.offload import Offload
from distill.llamacpp.model import load_draft
from tests import tiny
from tests.engines import assert_greedy, run, text
from tests.engines import greedy as request
from tests.engines import opened as engine_of
from tests.markov import (
    fixed,
    pooled_p_value,
)
from tests.methods.test_published import PROMPTS

PLACES = {"target": (-1, 0), "draft": (0, -1), "both": (-1, -1), "part": (2, -1)}
NEAR_TIE = 0.05  # A GPU rounds otherwise than the CPU.


def opened(pair, target_layers, draft_layers, **options):
    where = {"n_gpu_layers": target_layers, "draft_gpu_layers": draft_layers}
    return distill.Llama(pair[0], draft_model=pair[1], verbose=False, **where, **options)


def greedy(llama, prompt, count):
    return list(islice(llama.generate(prompt, temp=0), count))


def reused(context):
    """Gives llama.cpp's own count of the batches that needed no new graph."""
    return llama_cpp.llama_perf_context(context.context.handle).n_reused


@pytest.mark.parametrize("place", PLACES)
def test_greedy_output_is_the_targets(pair, place):
    llama = opened(pair, *PLACES[place])
    judge = open_slot(Model(pair[0]), 128, 1)
    for prompt, llama.draft_max in zip(PROMPTS, (None, 1, 3, 9), strict=True):
        tokens = greedy(llama, prompt, 40)
        judge.rewind(0)
        logits = judge.feed(prompt + tokens[:-1], len(tokens))
        assert (logits.max(1) - logits[np.arange(len(tokens)), tokens]).max() < NEAR_TIE
    llama.close()


@pytest.mark.parametrize("place", ["target", "draft", "both"])
def test_a_draft_guesses_as_it_does_on_the_cpu(pair, place):
    """A wrong state or a wrong row would leave the output right, and only slower."""

    def accepted(*layers):
        llama = opened(pair, *layers, draft_max=3)
        counts = []
        for prompt in PROMPTS[:2]:
            greedy(llama, prompt, 40)
            counts += [llama.speculation.accepted, llama.speculation.drafted]
        llama.close()
        return counts

    # Each place has its own search for the layers to skip.
    reference = (0, PLACES[place][1] if pair[1] == "self" else 0)
    assert accepted(*PLACES[place]) == pytest.approx(accepted(*reference), rel=0.1, abs=2)


def test_the_targets_graph_is_reused_in_nine_steps_of_ten(pair, monkeypatch):
    """A long copy changes the shape on purpose. At a width of 16, one answer has too few steps."""
    monkeypatch.setattr(LookupDrafter, "is_in_a_copy", lambda *_: False)
    llama, steps, drafted = opened(pair, -1, -1, n_ctx=512), 0, 0
    for _ in range(3):
        greedy(llama, PROMPTS[0], 440)
        steps += llama.speculation.steps - 2  # the first, and that at which the cache grows
        drafted += llama.speculation.drafted
    assert reused(llama._lent) > 0.9 * steps
    assert drafted or pair[1] == "lookup"
    llama.close()


def test_a_hybrids_widest_shape_is_the_last_that_keeps_its_graph(converted):
    def share(width):
        llama = opened(pair, -1, -1, draft_max=width - 1)
        greedy(llama, PROMPTS[0], 100)
        return reused(llama._lent) / llama.speculation.steps

    pair = converted / "qwen35.gguf", converted / "dflash-hybrid.gguf"
    widest = widest_of(opened(pair, -1, -1)._lent.context)
    assert share(widest) > 0.9 > 0.5 > share(widest + 1)


@pytest.mark.parametrize("pair", ["model", "trimmed", "eagle3", "qwen35-mtp"], indirect=True)
def test_a_drafts_graphs_are_reused(pair, monkeypatch):
    llama = opened(pair, -1, -1, draft_max=5)
    passes = []
    call = llama_cpp.llama_process
    monkeypatch.setattr(llama_cpp, "llama_process", lambda *a: passes.append(a[0]) or call(*a))
    greedy(llama, PROMPTS[0], 200)
    for handle in set(passes):
        assert llama_cpp.llama_perf_context(handle).n_reused > 0.9 * passes.count(handle)
    assert len(set(passes)) == 2 + hasattr(llama._engine.drafting.models[0], "_fuser")
    llama.close()


@pytest.fixture(scope="module")
def on_gpu(gguf_of):
    return open_draft(load_draft(gguf_of(), -1), 64, 1, 1)[0], open_slot(Model(gguf_of()), 64, 1)


@given(st.lists(st.tuples(st.integers(1, 12), st.integers(0, 12)), max_size=5))
def test_a_draft_sends_back_its_best_logits_however_it_is_fed(on_gpu, feeds):
    tokens = iter(np.random.default_rng(0).integers(5, 512, 64).tolist())
    draft, plain = on_gpu
    for slot in (draft.slot, plain):
        slot.rewind(0)
    for count, outputs in feeds:
        fed = list(islice(tokens, count))
        given = alone(draft.read(fed, min(outputs, count)))
        best, whole = given.spread(512), plain.feed(fed, min(outputs, count))
        kept = np.isfinite(best)
        assert draft.slot.tokens == plain.tokens and (kept.sum(1) == 32).all()
        assert best[kept] == pytest.approx(whole[kept], abs=NEAR_TIE)
        assert (whole.max(1) == np.where(kept, whole, -np.inf).max(1)).all()
        assert not outputs or sorted(given.candidates[-1]) == np.flatnonzero(kept[-1]).tolist()


def test_sampling_has_transformers_distribution(folder_of, gguf_of):
    """The draft draws from its best tokens alone, and the target's others must still come."""
    prompt, temperature = tiny.TOKENS[:6], 1.0
    target = open_slot(Model(gguf_of(), offload=Offload(-1)), 64, 1)
    draft = open_draft(load_draft(gguf_of(quant="Q4_0"), -1), 64, 1, 1)[0]
    proposer = fixed(ModelDrafter(draft, 512), 1)

    class FirstTokenFixed(Sampler):
        def choose(self, logits, draw):
            return super().choose(logits, draw) if draw else 300

    sampler = FirstTokenFixed(temperature, 0)
    drawn = [answer(target, prompt, 3, sampler, proposer).tokens[1] for _ in range(1000)]
    logits = tiny.transformers_logits(folder_of(), [*prompt, 300])[-1].astype(float)
    assert len(set(drawn)) > 32
    assert pooled_p_value(np.bincount(drawn, minlength=512), softmax(logits / temperature)) > 1e-3


def test_a_seed_takes_the_same_steps_at_one_width(gguf_of):
    llama = opened((gguf_of(), gguf_of(quant="Q4_0")), -1, -1)
    texts = {llama(PROMPTS[0], max_tokens=200, seed=1)["choices"][0]["text"] for _ in range(2)}
    assert len(texts) == 1 and reused(llama._lent) > 1.8 * llama.speculation.steps


@pytest.mark.skipif(not kernel.suitable(), reason="there is no kernel for this CPU")
def test_a_target_in_ram_keeps_the_kernel_beside_a_draft_on_a_gpu(gguf_of):
    target = gguf_of(quant="Q4_0")
    llama = opened((target, gguf_of()), 0, -1, draft_max=3)
    assert llama._workspace and not llama._engine.drafting.models[0]._slot.context.workspace
    assert greedy(llama, PROMPTS[0], 40) == greedy(opened((target, None), 0, 0), PROMPTS[0], 40)


def test_a_draft_stays_on_one_gpu_while_the_target_takes_all(gguf_of, logged):
    if len(gpus()) < 2:
        pytest.skip("there is only one GPU")

    def used(load):
        return {line.split()[6] for line in logged(load) if "assigned to device" in line} - {"CPU,"}

    assert len(used(lambda: Model(gguf_of(), offload=Offload(-1)))) > 1
    assert len(used(lambda: load_draft(gguf_of(), -1))) == 1


def test_several_requests_keep_their_answers_and_one_shape(pair):
    engine = engine_of(*pair, gpu_layers=-1, parallel=3, context=1024)
    sequences = run(engine, *(request(text(n, 9 + n), 150, draft_max=3) for n in range(3)))
    judge = open_slot(Model(pair[0]), 256, 1)
    for sequence in sequences:
        judge.rewind(0)
        logits = judge.feed(sequence.tokens[:-1], 150)
        assert (logits.max(1) - logits[np.arange(150), sequence.answer]).max() < NEAR_TIE
    steps = max(sequence.counts.steps for sequence in sequences)
    assert llama_cpp.llama_perf_context(engine.context.handle).n_reused > 0.6 * steps


@pytest.fixture(scope="module")
def ranked(gguf_of):
    return open_slot(Model(gguf_of(), offload=Offload(-1)), 64, 1)


@given(
    st.builds(
        Sampling,
        temperature=st.sampled_from([0, 0.7, 3, -1]),
        top_k=st.sampled_from([0, 1, 5, 40, 300]),
        repeat_penalty=st.sampled_from([1, 1, 3, 0.3]),
        presence_penalty=st.sampled_from([0, 0, 9, -9]),
        repeat_last_n=st.sampled_from([0, 12]),
        mirostat=st.sampled_from([0, 0, 0, 2]),
        biases=st.sampled_from([{}, {}, {77: 6.0}]),
        seed=st.integers(0, 99),
    )
)
def test_a_target_that_sends_its_best_tokens_chooses_as_it_does_from_all(ranked, sampling):
    def said(**fields):
        sampler = ChainSampler(ranked.model, sampling, repeatable=True, said=PROMPTS[0])
        ranked.rewind(0)
        engine = Engine([ranked], Drafting())
        return run(engine, Request(PROMPTS[0], sampler, 12, **fields))[0].answer

    whole = said(shows_logits=True)
    assert not ranked.context.ranking.count
    assert said() == whole
    if sampling == Sampling(sampling.temperature, seed=sampling.seed) and sampling.temperature >= 0:
        assert ranked.context.ranking.count


def test_one_request_that_needs_all_logits_gets_them_beside_another(gguf_of):
    engine = engine_of(gguf_of(), gguf_of(quant="Q4_0"), gpu_layers=-1, parallel=2, context=256)
    prompt = text(0, 9)
    plain, scored = run(engine, request(text(1, 9), 40), request(prompt, 8, logprobs=2))
    assert engine.context.ranking.count  # once the other has ended
    judge = open_slot(Model(gguf_of()), 64, 1)
    logprobs = log_softmax(judge.feed(scored.tokens[:-1], 8), 1)[np.arange(8), scored.answer]
    assert [score.logprob for score in scored.scores] == pytest.approx(logprobs, abs=NEAR_TIE)
    assert_greedy(judge, plain.request.prompt, plain.answer)


def test_the_stock_calls_get_all_logits_after_ours(gguf_of):
    llama = opened((gguf_of(), "lookup"), -1, 0)
    judge = open_slot(Model(gguf_of()), 64, 1).feed(PROMPTS[1])[0]
    greedy(llama, PROMPTS[0], 5)
    assert llama._lent.context.ranking.count
    llama.reset()
    llama.eval(PROMPTS[1])
    logits = llama_cpp.llama_get_logits_ith(llama.ctx, -1)[:512]
    assert logits == pytest.approx(judge.tolist(), abs=NEAR_TIE)


def test_a_block_draft_reads_every_state_on_the_gpu(gguf_of, tmp_path, monkeypatch):
    """The second prompt is read between the first's steps, and overwrites its rows."""
    target = gguf_of(num_hidden_layers=8)  # With fewer, the draft would read one layer twice.
    options = {"tokens": "2k", "quant": "F32", "until": "export", "device": "cpu"}
    distill.run(target, method="dspark", out=tmp_path, **options)

    def guessed(layers):
        engine = engine_of(target, tmp_path, gpu_layers=layers, part=8, parallel=2, context=256)
        requests = (request(text(n, 9 + 60 * n), 30, draft_max=3) for n in range(2))
        sequences = run(engine, *requests)
        drafters = engine.drafting.models
        for drafter in drafters:
            held = drafter._reading._held
            assert held == list(range(len(held))) and len(held) > 30
        return (
            engine,
            [
                drafter.distributions([*drafter._target.tokens, 7], 1, Sampler(1, 0))[0]
                for drafter in drafters
            ],
            [sequence.answer for sequence in sequences],
        )

    _, wanted, answers = guessed(0)
    monkeypatch.delattr(llama_cpp, "llama_get_embeddings_layer_inp")
    engine, got, same = guessed(-1)
    assert engine.context.taps.on_gpu and same == answers
    for own, other in zip(got, wanted, strict=True):
        best = own > 0
        assert best.sum() == 32
        assert own[best] == pytest.approx(other[best] / other[best].sum(), rel=0.05)
