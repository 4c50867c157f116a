"""Every way to draft keeps the target's output: self, a foreign vocabulary, and Medusa heads."""

import json

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

import distill
from distill.decode import sampling, self_draft
from distill.decode.cost import break_even
from distill.decode.sampling import Sampler
from distill.engine.drafting import Drafting, Speculating
from distill.engine.drafts import DraftSource
from distill.eval.race import agreement, answer
from distill.export.cached import as_gguf
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import Model, open_slot
from distill.llamacpp.layers.skipping import without_layers
from distill.methods import METHODS
from distill.train.batches import Batch
from tests import tiny
from tests.markov import (
    eager,
    fixed,
    pooled_p_value,
)
from tests.runs import kept_states

GREEDY = Sampler(0, 0)
ROUTES = ("self", "translated", "medusa")
KIND = "qwen2"  # whose inner states llama.cpp does not give


@pytest.fixture(scope="module")
def medusa(gguf_of, tmp_path_factory):
    out = tmp_path_factory.mktemp("medusa")
    distill.run(gguf_of(KIND), method="medusa", tokens="8k", quant="F32", out=out, until="export")
    return out


@pytest.fixture(scope="module")
def sources(gguf_of, medusa):
    return dict(zip(ROUTES, ("self", gguf_of(foreign=True), medusa / "draft.gguf"), strict=True))


@pytest.fixture(scope="module")
def loaded(gguf_of, sources):
    target = open_slot(model := Model(gguf_of(KIND)), 256, 1)
    drafts = {name: DraftSource(source).load_for(model, 1) for name, source in sources.items()}
    return target, {name: Speculating.of(draft, [target], 1) for name, draft in drafts.items()}


@pytest.mark.parametrize("route", ROUTES)
@given(
    prompt=st.lists(st.integers(0, 511), min_size=1, max_size=60),
    length=st.integers(0, 5),
    most=st.integers(1, 24),
)
def test_greedy_output_is_the_targets(loaded, route, prompt, length, most):
    target, drafting = loaded[0], loaded[1][route]
    drafting = drafting if length else eager(drafting.models[0])
    tokens = answer(target, prompt, most, GREEDY, drafting, length).tokens
    target.rewind(0)
    logits = target.feed(prompt + tokens[:-1], len(tokens))
    assert (logits.max(1) - logits[np.arange(len(tokens)), tokens]).max() < 0.02


@pytest.mark.parametrize("route", ROUTES)
def test_sampling_has_transformers_distribution(folder_of, loaded, route, monkeypatch):
    """Of the first token that is drafted. Without the correction, the test must fail."""
    (target, drafting), prompt, temperature = loaded, tiny.TOKENS[:6], 0.5
    logits = tiny.transformers_logits(folder_of(KIND), [*prompt, 300])[-1]

    class FirstTokenFixed(Sampler):
        def choose(self, logits, draw):
            return super().choose(logits, draw) if draw else 300

    def p_value():
        sampler, proposer = FirstTokenFixed(temperature, 0), fixed(drafting[route].models[0], 1)
        tokens = [answer(target, prompt, 3, sampler, proposer).tokens[1] for _ in range(1000)]
        exact = softmax(logits.astype(float) / temperature)
        return pooled_p_value(np.bincount(tokens, minlength=512), exact)

    target.rewind(0)
    assert p_value() > 0.01
    monkeypatch.setattr(sampling.Sampler, "_correct", lambda self, draw, ids, p: draw.token)
    assert p_value() < 1e-4


def assert_accepted_as_agreement_says(target, drafting, prompts, tokens):
    expected, accepted = 0, 0
    for prompt in prompts:
        plain = answer(target, prompt, tokens, GREEDY, Drafting()).tokens
        agreed, at = agreement(target, [drafting.models[0]], prompt, plain, 0)[0], 1
        while at < len(plain) - 1:
            expected, at = expected + agreed[at], at + 1 + int(agreed[at])
        accepted += answer(target, prompt, tokens, GREEDY, drafting, 1).counts.accepted
    assert expected > 5 and abs(accepted - expected) <= 2


@pytest.mark.parametrize("route", ["self", "medusa"])
def test_first_guesses_are_accepted_as_agreement_says(loaded, route):
    prompts = [tiny.TOKENS[:n] for n in range(5, 17)]
    assert_accepted_as_agreement_says(loaded[0], loaded[1][route], prompts, 150)


def test_so_are_translated_ones(steady_target, pretrained):
    """A random model knows no other's text, so these two are pretrained."""
    target = open_slot(model := Model(steady_target), 128, 2)
    drafting = Speculating.of(Model(as_gguf(pretrained("distilgpt2"))), [target], 2)
    prompts = [model.tokenize("In 1984, the city's 12 oldest bridges were")]
    assert_accepted_as_agreement_says(target, drafting, prompts, 48)


def test_eval_and_llama_take_every_route(gguf_of, sources, few_prompts, command):
    drafts = [word for source in sources.values() for word in ("--draft", source)]
    arguments = ["eval", "--target", gguf_of(KIND), *drafts, "--prompts", few_prompts]
    code, shown, said = command(*arguments, "--max-tokens", 12, "--draft-max", 3, "--json")
    assert code == 0 and "translated through text" in said and "shares the target's" in said
    for route, draft in zip(ROUTES, json.loads(shown)["drafts"], strict=True):
        assert (draft["kind"], draft["identical"], [*draft["commands"]]) == (
            route,
            1,
            ["draftsmith"],
        )
        assert draft["break_even"]["length"] == 3
        assert (draft["weight_bytes"] == 0) == (route == "self")
    shown = command(*arguments, "--max-tokens", 4)[1]
    assert "stock llama.cpp can't load" in shown and "breaks even at" in shown
    options = {"temperature": 0, "max_tokens": 20}
    expected = distill.Llama(gguf_of(KIND), verbose=False)("Tell me of", **options)["choices"]
    for source in sources.values():
        llama = distill.Llama(gguf_of(KIND), draft_model=source, draft_max=2, verbose=False)
        for _ in range(2):
            assert llama("Tell me of", **options)["choices"] == expected
            assert llama.speculation.drafted > 10
            llama.reset()
            llama.eval(llama.tokenize(b"Tell me"))


@pytest.mark.parametrize("kind", ["llama", "llama3", "qwen2", "qwen3", "gpt2", "falcon-7b"])
def test_skipping_layers_gives_transformers_logits_without_them(folder_of, gguf_of, tmp_path, kind):
    model = without_layers(GGUFFile(gguf_of(kind)), [1], 0, copy := tmp_path / "copy.gguf")
    assert model.shares_weights == (kind != "falcon-7b") != copy.exists()
    whole = transformers.AutoModelForCausalLM.from_pretrained(folder_of(kind))
    del next(m for m in whole.modules() if isinstance(m, torch.nn.ModuleList))[1]
    with torch.no_grad():
        expected = whole(torch.tensor([tiny.TOKENS]), use_cache=False).logits[0].numpy()
    assert tiny.error(open_slot(model, 64, 1).feed(tiny.TOKENS, len(tiny.TOKENS)), expected) < 0.01


def test_the_search_finds_idle_layers_and_is_made_once(folder_of, tmp_path, monkeypatch):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder_of(num_hidden_layers=8))
    for layer in (model.model.layers[n] for n in (2, 5)):
        layer.self_attn.o_proj.weight.data.zero_()
        layer.mlp.down_proj.weight.data.zero_()
    model.save_pretrained(tmp_path / "m")
    transformers.AutoTokenizer.from_pretrained(folder_of()).save_pretrained(tmp_path / "m")
    distill.export_gguf(tmp_path / "m", path := tmp_path / "m.gguf", quant="F32")
    for _ in range(2):
        draft = self_draft.self_draft(Model(path), 0, 1)
        logits = open_slot(draft, 64, 1).feed(tiny.TOKENS, len(tiny.TOKENS))
        assert draft.setting("block_count") == 6
        assert tiny.error(logits, tiny.llamacpp_logits(path)) < 1e-3
        monkeypatch.setattr(self_draft, "_Search", None)


def test_medusa_trains_as_it_drafts(medusa, loaded, monkeypatch):
    (target, drafting), sample = loaded, kept_states(medusa, 128)[0]
    start = next(i for i in range(len(sample)) if sample["role"][i : i + 4].all())
    monkeypatch.setattr("distill.train.learner.compute_dtype", lambda device: torch.float32)
    student, tokens = (
        METHODS["medusa"].learner(medusa / "student", torch.device("cpu"), 0),
        sample["token"].tolist(),
    )
    head, bias = student.tensors["head.weight"], student.tensors["head.bias"]
    target.rewind(0)
    target.feed_for_states(tokens[: start + 1])
    chain = list(student.guesses(Batch([sample[start:]]), None))
    for number in range(3):
        hidden = chain[number].hidden[0].detach()
        logits = drafting["medusa"].models[0]._logits(tokens, start + number + 2)
        assert (
            tiny.error(logits[student.weights.draft_ids()], (head @ hidden + bias).numpy()) < 0.05
        )


def test_refusals(medusa, gguf_of, tmp_path, command):
    heads = medusa / "draft.gguf"
    for message, call in {
        "states of width 128": lambda: distill.evaluate(gguf_of(hidden_size=64), [heads]),
        "serves only its own": lambda: distill.evaluate(gguf_of(foreign=True), [heads]),
        "as its target's draft": lambda: distill.evaluate(heads, ["lookup"]),
        "Use distill.Llama": lambda: distill.GGUFDraft(heads),
        "can't be Q4_K_M": lambda: distill.export_gguf(heads, tmp_path / "x", quant="Q4_K_M"),
        "three or more": lambda: distill.evaluate(gguf_of(num_hidden_layers=2), ["self"]),
    }.items():
        with pytest.raises(distill.DistillError, match=message):
            call()
    code, shown, _ = command("check", "--target", gguf_of(KIND), "--draft", heads)
    assert code == 1 and "stock llama.cpp can't load Medusa" in shown


def test_half_the_layers_at_80_percent_do_not_break_even_on_a_cpu():
    verify = [1 + 0.35 * drafted for drafted in range(16)]
    assert break_even(verify, 0.5, None).to_json() == pytest.approx(
        {"length": 1, "acceptance": 0.85, "agreement": 0.85}
    )
    point = break_even(verify, 0.1, 3)
    assert point.acceptance == pytest.approx(0.45)
    assert sum(point.agreement**n for n in range(4)) == pytest.approx(verify[3] + 0.3, 1e-3)
    assert break_even(verify, 1, 40).acceptance > 1
