import shutil

import numpy as np
import pytest
import torch
import transformers
from gguf import GGUFReader
from hypothesis import given
from hypothesis import strategies as st

import distill
from distill.decode.sampling import Sampler
from distill.engine.drafting import Drafting, Speculating
from distill.eval.race import agreement, answer
from distill.formats.gguf_file import GGUFFile
from distill.formats.samples import Role
from distill.llamacpp import Model, open_slot
from distill.llamacpp.contexts.passes import alone
from distill.methods import METHODS
from distill.methods.eagle3.lean import Ends, LeanDrafter
from distill.models.weights import Weights
from distill.train.batches import Batch
from tests import tiny
from tests.heads import assert_greedy_output_is_the_targets
from tests.markov import feed_tree
from tests.runs import kept_states

GREEDY = Sampler(0, 0)
LAYERS = [1, 3, 3]


class Logits(Sampler):
    def guess(self, logits):
        return logits.copy()


@pytest.fixture(scope="module")
def run(gguf_of, tmp_path_factory):
    out = tmp_path_factory.mktemp("head")
    distill.run(gguf_of(), method="eagle3", tokens="8k", quant="F32", out=out, until="export")
    return out


@pytest.fixture(scope="module")
def samples(run):
    return list(kept_states(run, 3 * 128))


@pytest.fixture(scope="module")
def loaded(run, gguf_of):
    target = open_slot(Model(gguf_of()), 400, 1)
    return target, Speculating.of(Model(run / "draft.gguf"), [target], 1)


def hidden_states(folder, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        states = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return torch.cat([states[layer][0] for layer in LAYERS], 1)


def test_the_cache_holds_transformers_hidden_states(samples, folder_of):
    for sample in samples[:3]:
        expected = hidden_states(folder_of(), sample["token"].tolist())
        expected = torch.nn.functional.rms_norm(expected, expected.shape[1:]).numpy()
        assert tiny.error(sample["features"].astype(float), expected) < 0.05


def test_a_tree_keeps_the_states_of_the_path_that_was_followed(folder_of, gguf_of):
    context = open_slot(Model(gguf_of("qwen3")), 64, 1)
    context.context.taps.watch(LAYERS)
    context.feed([5, 6, 7])
    feed_tree(context, [8, 9, 10, 11], [-1, 0, 0, 2])
    context.follow(2)
    context.follow(3)
    context.feed([12])
    expected = hidden_states(folder_of("qwen3"), [5, 6, 7, 8, 10, 11, 12]).numpy()
    assert tiny.error(context.states.at(LAYERS, 0, 7), expected) < 0.01


def test_training_unrolls_as_llama_cpp_drafts(run, samples, loaded, monkeypatch):
    """Every step of a chain, through the export and the drafter."""
    (target, drafting), sample = loaded, samples[0][:90].copy()
    sample["role"], tokens = Role.ANSWER, sample["token"].tolist()
    monkeypatch.setattr("distill.train.learner.compute_dtype", lambda device: torch.float32)
    student = METHODS["eagle3"].learner(run / "student", torch.device("cpu"), 0)
    monkeypatch.setattr("distill.methods.eagle3.unroll._QUERIES", 16)
    batch = Batch([samples[1][:50], sample], Role.ANSWER)
    head, ids = student.tensors["head.weight"], student.weights.draft_ids()
    for rng in (None, np.random.default_rng(0)):  # With it, only some chains go on.
        chain = list(student.guesses(batch, rng))
        assert len(chain) == 3
        slot = chain[2].rows[-3] - 3 - 50
        target.rewind(0)
        target.feed(tokens[: slot + 1])
        drafting.models[0].align([], 0)
        for step, (hidden, rows, _) in enumerate(chain):
            logits = alone(drafting.models[0].guess(tokens[: slot + 2 + step], Logits(0, 0)))
            own = hidden[rows.tolist().index(50 + slot + 1 + step)].detach()
            assert tiny.error(logits[ids], (head @ own).numpy()) < 0.05


def test_a_head_scores_alike_in_llama_cpps_graph_and_beside_it(run, gguf_of, monkeypatch):
    target, found = open_slot(Model(gguf_of()), 64, 1), []
    for lean in (True, False):
        monkeypatch.setattr("distill.methods.eagle3.drafter.is_lean", lambda *_, own=lean: own)
        (drafter,) = Speculating.of(Model(run / "draft.gguf"), [target], 1).models
        assert isinstance(drafter, LeanDrafter) == lean
        target.rewind(0)
        target.feed(tiny.TOKENS[:20])
        found.append([alone(drafter.guess(tiny.TOKENS[:n], Logits(0, 0))) for n in (21, 22, 23)])
    assert tiny.error(*map(np.array, found)) < 0.01


def test_a_head_copies_a_token_outside_its_vocabulary(gguf_of, tmp_path, monkeypatch):
    monkeypatch.setattr("distill.methods.head._DRAFT_VOCAB", [(384, 8)] * 2)
    target = gguf_of(tie_word_embeddings=True)
    distill.run(target, method="eagle3", tokens="2k", quant="F32", out=tmp_path, until="export")
    student = Weights(tmp_path / "student", head=METHODS["eagle3"].family)
    common = student.draft_ids()
    seen, taken_back = np.setdiff1d(np.arange(tiny.VOCAB), common)[:2].tolist()
    slot = open_slot(Model(target), 64, 1)
    (drafter,) = Speculating.of(Model(tmp_path / "draft.gguf"), [slot], 1).models
    slot.feed(text := [*common[9:14].tolist(), seen, int(common[20])])
    logits = alone(drafter.guess([*text, taken_back], Logits(0, 0)))
    assert set(np.flatnonzero(np.isfinite(logits))) == {*common, seen, taken_back}
    drafter.align(text := [*text, int(common[21])], 0)
    logits = alone(drafter.guess(text, Logits(0, 0)))
    assert set(np.flatnonzero(np.isfinite(logits))) == {*common, seen}
    ends = Ends(GGUFFile(tmp_path / "draft.gguf"), 1)
    guessed = ends.rare_rows(common[::7].tolist())
    assert np.corrcoef(guessed.ravel(), student.read("head.weight")[::7].ravel())[0, 1] > 0.95


@given(
    prompt=st.lists(st.integers(5, 12), min_size=1, max_size=200),
    length=st.integers(0, 5),
    most=st.integers(1, 30),
)
def test_greedy_output_is_the_targets(loaded, prompt, length, most):
    assert_greedy_output_is_the_targets(loaded, prompt, length, most)


def test_first_guesses_are_accepted_as_agreement_says(loaded):
    (target, drafting), prompt = loaded, tiny.TOKENS[:9]
    plain = answer(target, prompt, 350, GREEDY, Drafting()).tokens
    agreed, at, accepted = agreement(target, [drafting.models[0]], prompt, plain, 0)[0], 1, 0
    while at < len(plain) - 1:
        accepted, at = accepted + agreed[at], at + 1 + int(agreed[at])
    fast = answer(target, prompt, 350, GREEDY, drafting, 1)
    assert accepted > 10 and abs(fast.counts.accepted - accepted) <= 2


def test_llama_takes_a_head_and_survives_a_cache_it_did_not_fill(run, gguf_of):
    options = {"temperature": 0, "max_tokens": 40}
    expected = distill.Llama(gguf_of(), verbose=False)("Tell me of", **options)["choices"]
    llama = distill.Llama(gguf_of(), draft_model=run / "draft.gguf", draft_max=2, verbose=False)
    llama.eval(llama.tokenize(b"Tell me"))
    for _ in range(2):
        assert llama("Tell me of", **options)["choices"] == expected
        assert llama.speculation.accepted > 0


def test_a_head_with_a_short_context_goes_on_to_the_targets_limit(run, gguf_of, tmp_path):
    path = shutil.copy(run / "draft.gguf", tmp_path)
    GGUFReader(path, "r+").fields["eagle3.context_length"].parts[-1][0] = 32
    llama = distill.Llama(gguf_of(), draft_model=path, draft_max=3, n_ctx=256, verbose=False)
    bias = {llama.token_eos(): -100, 0: -100}
    usage = llama(tiny.TOKENS, temperature=0, max_tokens=None, logit_bias=bias)["usage"]
    assert usage["total_tokens"] == 256 and llama.speculation.drafted > 200


def test_a_head_is_refused_where_llama_cpp_would_abort(run, gguf_of, folder_of, tmp_path):
    head = run / "draft.gguf"
    for message, call in {
        "has 2 of width 128": lambda: distill.evaluate(gguf_of(num_hidden_layers=2), [head]),
        "has 4 of width 64": lambda: distill.evaluate(gguf_of(hidden_size=64), [head]),
        "Give it as the draft": lambda: distill.evaluate(head, ["lookup"]),
        "Use distill.Llama": lambda: distill.GGUFDraft(head),
        "whole language model": lambda: distill.plan_run(run / "student"),
        "can't be trimmed": lambda: distill.export_gguf(head, tmp_path / "x", head_tokens=64),
        "other tokens": lambda: distill.export_gguf(
            head, tmp_path / "x", match=folder_of(vocab_size=768)
        ),
    }.items():
        with pytest.raises(distill.DistillError, match=message):
            call()


def test_check_says_whether_a_head_fits(run, gguf_of, folder_of, command):
    arguments = ["check", "--draft", run / "draft.gguf", "--target"]
    assert command(*arguments, folder_of())[0] == command(*arguments, gguf_of())[0] == 0
    code, shown, _ = command(*arguments, gguf_of(hidden_size=64))
    assert code == 1 and "has 4 of width 64" in shown and "--match" not in shown


def test_a_closed_llama_loads_no_head(run, gguf_of):
    llama = distill.Llama(gguf_of(), draft_model="lookup", verbose=False)
    llama.close()
    llama.draft_model = run / "draft.gguf"
    with pytest.raises(ValueError, match="closed"):
        next(llama.generate([5]))
