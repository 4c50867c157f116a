"""A teacher without a sibling gets a draft from a small model of another family."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distill
from distill.decode.timing import Timings
from distill.engine.compatibility import vocabulary_problems
from distill.engine.drafts import DraftSource
from distill.eval import audition
from distill.export.tokenizer import tokenizer_of, vocabulary_of
from distill.formats.rundir import run_draft
from distill.formats.samples import ROW, Role, Samples, opening_of
from distill.llamacpp import Model
from distill.llamacpp.vocabulary.matching import Vocabulary, is_foreign, same_language
from distill.methods.align.donor import finding
from distill.methods.align.donor.own_tokens import OwnTokens
from distill.models import small
from distill.models.weights import Weights
from distill.pipeline.text import with_short_openings
from distill.templates.template import Template
from tests import tiny

THINKING = (
    tiny.CHATML + "{% if enable_thinking is defined and not enable_thinking %}Now:{% endif %}"
)


@pytest.fixture
def donors(tmp_path, monkeypatch):
    """Two of them, in place of the published ones. Their agreements are given, by layers."""
    folders = [
        tiny.make(tmp_path / name, foreign=True, num_hidden_layers=layers)
        for name, layers in (("poor", 1), ("good", 2))
    ]
    (folders[1] / "README.md").write_text("---\nlicense: mit\n---\n")
    listed = dict.fromkeys(map(str, folders), "mit")
    monkeypatch.setattr(finding, "listed_for", lambda teacher, own_text: listed)
    monkeypatch.setenv("DISTILL_CACHE", str(tmp_path / "cache"))
    return folders


def scoring(monkeypatch, translated, other, verify=1.0):
    """Random models agree with nothing, so the figures are given. The real scoring still runs."""
    real = audition.score

    def score(target, drafters, samples):
        real(target, drafters, samples)
        depths = [hasattr(d, "_translation") and d._draft.model.file.depth for d in drafters]
        agreements = [translated * depth / 2 if depth else other for depth in depths]
        return agreements, Timings(1, [1.0] * 16, [0.01] * len(drafters))

    def timed(config, options):
        return Timings(0.001, [1 + verify * n for n in range(16)], [0.01] * len(options)), 1000

    monkeypatch.setattr(audition, "score", score)
    monkeypatch.setattr("distill.planner.latency.timed", timed)


@pytest.mark.parametrize("own_tokens_win", [True, False])
def test_a_run_starts_from_the_best_donor(
    donors, own_tokens_win, folder_of, few_prompts, tmp_path, monkeypatch
):
    scoring(monkeypatch, 0.9, 0.5 if own_tokens_win else 0.95, verify=0.1)
    teacher, out, good = folder_of("granite-moe"), tmp_path / "run", str(donors[1])
    options = {"out": out, "tokens": "2k", "quant": "Q8_0", "prompts": few_prompts}
    report = distill.run(teacher, **options)
    plan, target = report["run"]["plan"], out / "target.gguf"
    assert (plan["source"], plan["agreement"]) == (good, 0.9)
    assert plan["auditioned"] == list(map(str, donors))
    own = ["draft.gguf", "fastest.gguf"][: 1 + own_tokens_win]
    assert [draft["name"] for draft in report["drafts"]] == [*own, good, "lookup"]
    assert "good, which is under the licence mit" in (out / "README.md").read_text()

    assert distill.check_draft(target, out)["compatible"]
    assert DraftSource.of(out, target, 0).origin == out / own[-1]
    assert (vocabulary_of(out / own[-1]) == vocabulary_of(good)) == own_tokens_win
    assert distill.chat(target, out, "Hello", max_tokens=8, draft_max=2, quiet=True)["timings"]

    (out / own[-1]).unlink()
    with pytest.raises(distill.DistillError, match="Repeat its distill run"):
        run_draft(out, fastest=True)
    assert distill.run(teacher, **options)["run"]["plan"] == plan
    assert (out / own[-1]).exists()


def test_a_donor_that_cannot_be_loaded_is_not_planned_for(donors, gguf_of, monkeypatch):
    real = DraftSource.of

    def source(name, *args):
        if name == str(donors[1]):
            raise distill.DistillError("the hub did not serve it")
        return real(name, *args)

    monkeypatch.setattr(DraftSource, "of", source)
    sources = {row["source"] for row in distill.plan_run(gguf_of("smollm3"))["candidates"]}
    assert str(donors[0]) in sources and str(donors[1]) not in sources


@pytest.mark.parametrize(("size", "foreign"), [(780, True), (990, False), (1300, False)])
def test_the_start_of_a_larger_vocabulary_is_another_one(size, foreign):
    target, draft = (Vocabulary("bpe", [*map(str, range(n))], None, None) for n in (1000, size))
    assert is_foreign(target, draft) == foreign != same_language(target.tokens, draft.tokens)
    assert not vocabulary_problems(target, draft, head=True)


def test_a_plan_without_weights_estimates_a_donors_agreement(donors, folder_of):
    plan = distill.plan_run(folder_of("smollm3"))
    ready = {row["source"] for row in plan["candidates"] if row["method"] == "off the shelf"}
    assert (ready, plan["auditioned"]) == (set(map(str, donors)), [])
    assert "eagle3" in {row["method"] for row in plan["candidates"]}


@pytest.mark.parametrize(
    ("terminal", "flags", "typed", "runs"),
    [
        (True, [], False, False),
        (True, [], True, True),
        (True, ["--yes"], None, True),
        (False, [], None, True),
    ],
)
def test_a_run_that_should_gain_nothing_asks_on_a_terminal(
    terminal, flags, typed, runs, gguf_of, command, tmp_path, monkeypatch
):
    scoring(monkeypatch, 0, 0, verify=5)
    asked = []
    monkeypatch.setattr("typer.confirm", lambda text, err: asked.append(text) or typed)
    monkeypatch.setattr("distill.cli._on_a_terminal", lambda: terminal)
    options = ["--out", tmp_path / "run", "--tokens", "1k", "--until", "generate", *flags]
    code, _, said = command("run", "--teacher", gguf_of("qwen2"), *options)
    assert "expects no gain" in said
    assert (code, (tmp_path / "run").exists()) == (0 if runs else 2, runs)
    assert bool(asked) == (typed is not None)


@pytest.mark.parametrize(
    ("kind", "vocab", "sibling"),
    [
        ("qwen3-moe", 151936, "Qwen/Qwen3-0.6B"),
        ("qwen2", 152064, "Qwen/Qwen2.5-0.5B-Instruct"),
        ("llama", 128258, "meta-llama/Llama-3.2-1B-Instruct"),
        ("gemma3", 262208, "google/gemma-3-270m-it"),
        ("granite", 49155, None),
        ("llama", 32000, None),
    ],
)
def test_a_sibling_is_found_whatever_the_name(kind, vocab, sibling, folder_of, tmp_path):
    config = json.loads((folder_of(kind) / "config.json").read_text()) | {"vocab_size": vocab}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert small.sibling_of(Weights(tmp_path, "my-fine-tune")) == sibling


def test_the_audition_is_the_targets_greedy_text(steady_target, tmp_path, monkeypatch):
    monkeypatch.setenv("DISTILL_CACHE", str(tmp_path))
    monkeypatch.setattr(audition, "_SECONDS", 0)
    placement = distill.llamacpp.place()
    drafts = [str(steady_target), "absent.gguf"]
    results = audition.audition(steady_target, drafts, placement, None).results
    assert {name: result.agreement for name, result in results.items()} == {str(steady_target): 1}


@pytest.mark.parametrize(("asked", "thinks"), [(None, True), (True, True), (False, False)])
def test_the_commands_serve_in_the_mode_that_was_measured(asked, thinks, gguf_of, few_prompts):
    target = gguf_of(template=THINKING)
    assert Template(Model(gguf_of(), vocab_only=True)).thinks is None
    report = distill.evaluate(target, ["lookup"], prompts=few_prompts, max_tokens=4, thinking=asked)
    ours, stock = report["drafts"][0]["commands"].values()
    assert report["thinking"] is thinks
    assert ("--no-thinking" in ours, "--reasoning off" in stock) == (not thinks, not thinks)
    chats = (distill.chat(target, None, "Hi", max_tokens=1, thinking=x) for x in (asked, True))
    own, thinking = (chat["timings"][0]["prompt_n"] for chat in chats)
    assert (own == thinking) == thinks


@pytest.mark.parametrize("opening", [20, 200])
def test_a_long_system_prompt_is_cut_short_for_training(opening):
    samples = tiny.samples(48, 260)
    for sample in samples:
        sample["token"][:opening], sample["role"][:opening] = np.arange(opening), Role.GIVEN
    shorter = with_short_openings(Samples.of(samples), opening_of(samples))
    assert {len(sample) for sample in shorter} == ({260} if opening == 20 else {260, 108})
    for before, after in zip(samples, shorter, strict=True):
        assert np.array_equal(before[before["role"] > 0], after[after["role"] > 0])


@given(st.text("ab cé1.\n字", min_size=2, max_size=60))
def test_a_donor_learns_the_teachers_text_in_its_own_tokens(vocabularies, text):
    """The teacher gives its own text a chance of 0.9, and the rest to one other word."""
    target, donor = vocabularies
    tokens, (other, *_) = target.tokenize("So" + text), target.tokenize(" the")
    sample = np.zeros(len(tokens) - 1, ROW)
    sample["token"], sample["role"], sample["logprob"] = tokens[:-1], Role.ANSWER, -np.inf
    sample["top"][:, 0], sample["top"][:, 1] = tokens[1:], other
    sample["logprob"][:, :2] = np.log([0.9, 0.1])
    rows = OwnTokens(target, donor)(sample)
    taught = rows[rows["role"] > 0]
    own = [*rows["token"].tolist(), rows["top"][-1, 0]]
    if rows["role"][-1]:
        assert donor.text(own).endswith("So" + text)
    assert (rows["top"][:-1, 0] == rows["token"][1:])[rows["role"][:-1] > 0].all()
    chances = np.exp(taught["logprob"], dtype=float)
    assert chances.sum(1) == pytest.approx(1, abs=0.002) and (chances[:, 0] > 0.89).all()
    assert all(" the".startswith(donor.text([t])) for t in taught["top"][:, 1] if t >= 0)


@pytest.fixture(scope="module")
def vocabularies(folder_of):
    return tokenizer_of(folder_of()), tokenizer_of(folder_of(foreign=True))
