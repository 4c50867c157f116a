"""Each benchmark runs here on a tiny model. Its figures must be sound, but may miss its targets."""

import json
import os
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from scipy.special import softmax

import distill
from benchmarks import (
    context,
    crowded,
    deep_cuts,
    donors,
    falcon,
    fidelity,
    fitted,
    heads,
    loading,
    padding,
    passes,
    pruning,
    race,
    random_start,
    schemas,
    siblings,
    soak,
    stock_draft,
    traffic,
    unseen,
)
from benchmarks.calls import __main__ as calls
from benchmarks.calls import cases
from benchmarks.servers import ask, serving
from benchmarks.watch import watched
from distill.data.prompts import read_prompts
from distill.formats.recording import Recording
from distill.llamacpp import Model, kernel, open_slot
from distill.models.weights import Weights
from tests import tiny
from tests.runs import keep_last_weights

needs_the_kernel = pytest.mark.skipif(not kernel.suitable(), reason="the kernel is not used here")
reads_proc = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture
def figures(capsys):
    def run(main, *arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(*arguments)
        found = json.loads(capsys.readouterr().out)
        assert ended.value.code == (not all(found["targets"].values()))
        return found

    return run


def test_a_race_fails_when_its_ratio_is_out_of_reach(figures, gguf_of, few_prompts, monkeypatch):
    words = ["race", few_prompts, gguf_of(), "lookup", 1000, "--draft", gguf_of(), "--useless"]
    monkeypatch.setattr(sys, "argv", [*map(str, words), "--max-tokens", "16"])
    found = figures(race.main)
    ours, lookup = (found[name]["tokens a second"][0] for name in ("ours", "lookup"))
    assert found["prompts"] == 2 and found["at 0.0"]["ratio"] == pytest.approx(ours / lookup)
    assert found["targets"] == {"1000.0x at 0.0": False, "1000.0x at 0.7": False}


def test_a_run_is_held_to_its_plan(figures, gguf_of, folder_of, few_prompts, tmp_path):
    donor = folder_of(foreign=True, num_hidden_layers=1)
    options = {"tokens": "1k", "quant": "Q8_0", "until": "export"}
    distill.run(gguf_of(), student=donor, out=tmp_path / "run", **options)
    found = figures(donors.main, few_prompts, gguf_of(), tmp_path / "run")
    assert found["the plan"]["agreement"] > 0.3 > 0.2 > found["the run"]["agreement"]
    assert not found["targets"]["the plan's agreement"]


def test_a_fitted_run_is_held_to_each_rival(figures, gguf_of, folder_of, few_prompts, tmp_path):
    start, run = str(folder_of(num_hidden_layers=1)), str(tmp_path / "run")
    distill.run(gguf_of(), student=start, tokens="1k", quant="Q8_0", until="export", out=run)
    found = figures(fitted.main, few_prompts, gguf_of(), "1000", run, start, "lookup")
    for rival in (start, "lookup"):
        ours, theirs = found[rival]["ours"], found[rival]["theirs"]
        assert found[rival]["ratio"] == pytest.approx(ours["speedup"] / theirs["speedup"])
        assert not found["targets"][f"1000x over {rival}"]
    error = abs(found["planned agreement"] - ours["agreement"])
    assert found["targets"]["the plan's agreement"] == (error <= 0.07)


def test_a_run_races_the_best_stock_draft(
    figures, gguf_of, folder_of, few_prompts, tmp_path, monkeypatch
):
    stock, run = folder_of(num_hidden_layers=1), tmp_path / "run"
    distill.run(gguf_of(), student=stock, tokens="1k", quant="Q8_0", until="export", out=run)
    monkeypatch.setattr(stock_draft, "QUANTS", ("Q8_0", "Q4_0"))
    monkeypatch.setattr(stock_draft, "TEMPERATURES", (0.0,))
    words = ["stock_draft", few_prompts, gguf_of(), run, 1000, "--stock", stock]
    monkeypatch.setattr(sys, "argv", list(map(str, words)))
    found = figures(stock_draft.main)
    row = found["at 0.0"]
    assert found["heats"][found["stock"]] == max(found["heats"].values())
    speeds = [row[name]["tokens_per_second"] for name in ("ours", "stock")]
    assert row["ratio"] == pytest.approx(speeds[0] / speeds[1])
    assert found["targets"] == {"1000.0x at 0.0": False}


def test_a_head_is_held_to_the_stock_draft_and_its_own_text(
    figures, gguf_of, folder_of, few_prompts, tmp_path, monkeypatch
):
    distill.run(
        gguf_of(), method="eagle3", tokens="1k", quant="Q8_0", until="export", out=tmp_path / "r"
    )
    monkeypatch.setattr(stock_draft, "QUANTS", ("Q8_0",))
    monkeypatch.setattr(heads, "TEMPERATURES", (0.0,))
    stock = folder_of(num_hidden_layers=1)
    words = ["heads", few_prompts, gguf_of(), 1000, tmp_path / "r", "--stock", stock, "--long", 512]
    monkeypatch.setattr(sys, "argv", list(map(str, words)))
    found = figures(heads.main)
    ours, theirs, _ = found["at 0.0"]["drafts"].values()
    assert found["at 0.0"]["ratio"] == pytest.approx(ours["speedup"] / theirs["speedup"])
    (gap,) = found["held-out less real"].values()
    assert gap + ours["agreement"] == pytest.approx(heads.held_out(tmp_path / "r"))
    assert (
        not found["targets"]["1000.0x at 0.0"] and 0 < found["in a long context"]["tokens"] <= 416
    )


def test_traffic_is_recorded_by_one_of_three_servers(gguf_of, tmp_path, monkeypatch):
    monkeypatch.setattr(traffic, "MAX_TOKENS", 8)
    prompts = traffic.requests()
    assert len(set(map(str, prompts))) == len(prompts) > 130
    slowness = {}

    @contextmanager
    def known(command):
        with serving(command) as url:
            slowness[url] = 2 if "--record" in command else 0.25 if "--history" in command else 1
            yield url

    def on_a_steady_clock(url, *request):
        reply = ask(url, *request)
        return replace(reply, seconds=slowness[url] * reply.tokens)

    monkeypatch.setattr(traffic, "serving", known)
    monkeypatch.setattr(traffic, "ask", on_a_steady_clock)
    found = traffic.served(gguf_of(), gguf_of(), tmp_path / "recording", prompts[:3])
    assert [found[name]["ratio"] for name in ("recording", "history")] == pytest.approx([0.5, 4])
    recorded = [exchange.messages for exchange in Recording(tmp_path / "recording").newest_first()]
    assert list(dict.fromkeys(map(str, recorded))) == list(map(str, prompts[2::-1]))


def test_an_answer_that_ends_at_once_counts_no_tokens(gguf_of):
    command = [sys.executable, "-m", "distill", "serve", "--target", gguf_of(), "--draft", "lookup"]
    with serving(command) as url:
        reply = ask(url, [{"role": "user", "content": "Hello"}], 0, 16, logit_bias={"2": 100})
    assert (reply.text, reply.tokens, race.speed(reply)) == ("", 0, 0)


@needs_the_kernel
def test_passes_are_timed_by_size_and_by_type(figures, gguf_of, monkeypatch):
    monkeypatch.setattr(passes, "MOST_STEAL", 1)
    monkeypatch.setattr(passes, "SHAPE", Weights(gguf_of()).shape)
    found = figures(passes.by_size, gguf_of(quant="Q8_0"), 1)
    prompt = found["prompt"]
    assert prompt["speed-up"] == pytest.approx(prompt["llama.cpp's ms"] / prompt["ms"], abs=0.02)
    assert list(figures(passes.by_type, "Q4_0")["Q4_0"]) == list(map(str, passes.WORKS))


@needs_the_kernel
def test_a_long_context_is_timed_on_the_same_cache(figures, gguf_of, monkeypatch):
    monkeypatch.setattr(passes, "MOST_STEAL", 1)
    path = gguf_of("qwen3", head_dim=256)
    row = figures(context.main, path, 300, 1)["q8_0"]
    assert row["speed-up"] == pytest.approx(row["llama.cpp's ms"] / row["ms"])
    ours, copy = (open_slot(Model(path), 64, 1) for _ in "ab")
    ours.feed([5, 6, 7])
    context.copy_cache(ours, copy)
    assert np.array_equal(ours.feed([8]), copy.feed([8]))


def test_the_slower_of_two_processes_counts(figures, gguf_of, monkeypatch):
    monkeypatch.setattr(crowded, "ROUNDS", 1)
    found = figures(crowded.main, gguf_of(), 0.2)
    assert found["ratio"] == found["the slower of two"] / found["tokens a second alone"]


def test_a_padded_model_says_the_same_at_a_larger_cost(gguf_of, tmp_path):
    small, large = gguf_of(quant="Q4_K_M", hidden_size=256), tmp_path / "large.gguf"
    padding.pad(small, large, padding.Padding(7, 3))
    assert Model(large).file.depth == 7 and large.stat().st_size > 3 * small.stat().st_size
    assert tiny.error(tiny.llamacpp_logits(large), tiny.llamacpp_logits(small)) < 1e-5


def test_fidelity_tells_rounded_inputs_from_exact_ones(figures, gguf_of, tmp_path):
    (text := tmp_path / "text.txt").write_text(tiny.TEXT)
    exact, rounded = gguf_of(), gguf_of(quant="Q4_0")
    found = figures(fidelity.main, text, exact, rounded)
    assert found[exact.name]["KL"]["ours"] < 0.1 * found[rounded.name]["KL"]["ours"] < 0.01


def test_loading_counts_a_whole_process(figures, gguf_of, monkeypatch):
    monkeypatch.setattr(loading, "ROUNDS", 1)
    row = figures(loading.main, gguf_of())[gguf_of().name]
    assert 20 < row["MiB"]["stock"] < 500 and 20 < row["MiB"]["ours"] < 500


def test_a_bypass_scores_as_a_drop_in_transformers_does(
    folder_of, few_prompts, tmp_path, monkeypatch
):
    monkeypatch.setattr(unseen, "WINDOWS", 1)
    monkeypatch.setattr(unseen, "WINDOW", 256)
    monkeypatch.setattr(pruning, "CHAT", 300)
    bench = pruning.Bench(few_prompts, tmp_path, str(folder_of()), 3)
    dropped = bench.row("drop", partial(bench.simple, ridge=False))
    bypassed = bench.row("bypass", partial(bench.bypassing, [int(dropped["without"])]))
    whole = bench.row("teacher", bench.whole)
    assert dropped["perplexity"] == pytest.approx(bypassed["perplexity"], rel=0.01)
    assert whole["top-1 on answers"] > 0.95 > dropped["top-1 on answers"]
    fitted = bench.row("ridge", partial(bench.simple, ridge=True))
    assert fitted["perplexity"]["answers"] < dropped["perplexity"]["answers"]


def test_each_start_of_a_deep_cut_is_another_draft(
    figures, gguf_of, few_prompts, tmp_path, monkeypatch
):
    monkeypatch.delitem(deep_cuts.STARTS, "no-circuit")
    monkeypatch.delitem(deep_cuts.STARTS, "no-fits")
    found = figures(deep_cuts.main, few_prompts, tmp_path, str(gguf_of()), "40%", "1k")
    assert found["ours"]["our lead"] == [0, 0, 0]
    lead = found["ours"]["agreement"][0] - found["random"]["agreement"][0]
    assert found["random"]["our lead"][0] == pytest.approx(lead, abs=0.002) and lead != 0
    assert found["targets"] == {"no worse than random": lead > 0}


def test_a_rival_from_random_weights_trains_all_of_them(gguf_of, tmp_path, monkeypatch):
    # A random teacher repeats its last token, as an untrained student does, so that could be kept.
    keep_last_weights(monkeypatch)
    teacher, run = str(gguf_of()), tmp_path / "run"
    distill.run(teacher, size="40%", tokens="1k", out=run, until="generate")
    random_start.write_random(tmp_path / "start", teacher, "40%")
    random_start.main(run, teacher, "40%", "1e-2", tmp_path / "rival")
    start, rival = Weights(tmp_path / "start"), Weights(tmp_path / "rival")
    assert not any(np.allclose(start.read(n), rival.read(n)) for n in start.shape.tensors())


def test_agreement_at_a_temperature_is_the_overlap_of_the_two_distributions(gguf_of, few_prompts):
    target, draft = gguf_of(), gguf_of(seed=1)
    passages = unseen.answers(read_prompts(few_prompts), Model(target), 200, temperature=0.7)
    own, other = unseen.logits_of(target), unseen.logits_of(draft)
    count = sum(passage.scored for passage in passages)
    overlap = sum(
        np.minimum(*(softmax(f(p.tokens[:-1], p.scored) / 0.7, 1) for f in (own, other))).sum()
        for p in passages
    )
    found = [sum(siblings.accepted(f, p, 0.7) for p in passages) / count for f in (own, other)]
    assert found == pytest.approx([1, overlap / count], abs=0.06) and overlap < 0.7 * count


@reads_proc
def test_a_narrow_falcon_is_cut_and_exported(figures, folder_of, pretrained, tmp_path_factory):
    pretrained("smollm2-135m")
    whole = replace(Weights(folder_of("falcon-40b", hidden_size=256)).shape, vocab=49152)
    found = figures(falcon.prune, tmp_path_factory.mktemp("cut"), whole, replace(whole, ffn=256))
    assert found["4 layers"]["teacher GB"] > found["2 layers"]["teacher GB"]
    assert all(figures(falcon.export, tmp_path_factory.mktemp("export"), whole)["targets"].values())


@reads_proc
def test_a_watched_command_is_not_charged_its_parents_memory(tmp_path):
    script = "import time; held = b'x' * (50 << 20); time.sleep(1)"
    usage = watched([sys.executable, "-c", script], tmp_path)
    assert 50 << 20 < usage.unmapped <= usage.memory < 100 << 20


def test_answers_to_schemas_are_judged(figures, gguf_of, monkeypatch):
    words = ["schemas", gguf_of(), "none", 1, "--draft", gguf_of(), "--answers", 4, "--limit", 0]
    monkeypatch.setattr(sys, "argv", list(map(str, words)))
    assert figures(schemas.main)["answers"] == {"valid": 4}
    assert schemas.judged('{"age": 36}', {"properties": {"age": {"maximum": 20}}}) == "invalid"


def test_a_case_counts_the_peer_at_its_best_and_judges_growth():
    def taking(small, large):
        return cases.cold(lambda scale: cases.Cost(small if scale == 1 else large, scale << 20))

    peers = {"slow": taking(3, 90), "fast": taking(2, 20)}
    row = cases.compare(cases.Case("case", {cases.OURS: taking(1, 30), **peers}))
    assert row["peer"]["setting"] == "fast" and row[cases.OURS]["growth in time"] == 30
    assert list(cases.verdicts(row).values()) == [False, True, False]


@reads_proc
def test_a_command_a_route_and_a_class_are_timed(figures, folder_of, monkeypatch):
    if not (server := os.environ.get("LLAMA_SERVER")):
        pytest.skip("$LLAMA_SERVER names no peer")
    monkeypatch.setattr(cases, "ROUNDS", [(1, 100)])
    model = str(folder_of())
    found = figures(calls.main, model, model, model, server, "", "^check|^/detok|^Llama, by answer")
    rows = [row for row in found.values() if isinstance(row, dict) and cases.OURS in row]
    assert ["peer" in row for row in rows] == [False, True, True]
    assert all(20 < size < 1000 for row in rows for size in row[cases.OURS]["MiB"])


def test_a_short_soak_has_no_wrong_answer(figures, gguf_of, monkeypatch):
    monkeypatch.setattr(soak, "REQUESTS", 120)
    monkeypatch.setattr(soak, "TEXTS", soak.TEXTS[:1])
    found = figures(soak.main, gguf_of(), "lookup")
    assert found["wrong"] == [] and all(found[kind] for kind in soak.KINDS)
