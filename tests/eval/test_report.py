import json
import shlex
import shutil
import subprocess
import sys
from types import SimpleNamespace as Fields

import numpy as np
import pytest
from scipy import stats

import distill
from distill.data.prompts import Prompt
from distill.decode.cost import best_length
from distill.decode.speculation import Speculation
from distill.engine.drafts import DraftSource
from distill.eval.figures import best_draft, draft_figures, interval, leads, loops
from distill.eval.measure import EvalConfig, measure
from distill.eval.race import Answer, Lap, Round
from distill.eval.report.verdict import offered, verdict
from distill.llamacpp import place


def test_eval_gives_the_figures_and_keeps_text_as_text(gguf_of, tmp_path, command):
    name = shutil.copy(gguf_of(), tmp_path / "<script>[bold]it's $(x).gguf")
    rows = [{"turns": [f"Tell me {n} things"], "category": f"<i>[red]{n % 2}"} for n in range(5)]
    (prompts := tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = ["eval", "--target", gguf_of(), "--draft", name, "--draft", "lookup", "--limit", 4]
    arguments += ["--prompts", prompts, "--max-tokens", 21, "--draft-max", 3]
    code, out, _ = command(*arguments, "--json", "--report", tmp_path / "r.html")
    report = json.loads(out)
    twin, lookup = report["drafts"]
    assert (code, report["format"], report["prompts"], lookup["name"]) == (0, 1, 4, "lookup")
    assert min(twin["agreement"], twin["acceptance"]) > 0.95 and twin["identical"] == 1
    assert 3.6 < twin["tokens_per_step"] <= 4
    assert twin["speedup"] == pytest.approx(
        twin["tokens_per_second"] / report["plain"]["tokens_per_second"]
    )
    assert twin["speedup_ci95"][0] < twin["speedup_ci95"][1]
    assert [c["prompts"] for c in twin["by_category"].values()] == [2, 2]
    assert str(name) in shlex.split(twin["commands"]["llama-server"])
    page = (tmp_path / "r.html").read_text()
    assert "<script>" not in page and "<i>" not in page and "&lt;script&gt;" in page
    assert page.count("<svg") == 2 and "http" not in page
    assert "<i>[red]1" in command(*arguments)[1]


def test_eval_needs_no_torch(folder_of, few_prompts):
    script = (
        "import sys, distill; sys.modules['torch'] = sys.modules['transformers'] = None;"
        "_, model, prompts = sys.argv;"
        "report = distill.evaluate(model, [model], prompts=prompts, temperature=0.7, draft_max=2);"
        "assert report['drafts'][0]['acceptance'] > 0.9"
    )
    subprocess.run([sys.executable, "-c", script, folder_of(), few_prompts], check=True)


def test_a_page_never_replaces_someone_elses_file(gguf_of, tmp_path):
    (page := tmp_path / "index.html").write_text("<p>mine</p>")
    with pytest.raises(distill.DistillError, match="not a report of ours"):
        distill.evaluate(gguf_of(), ["lookup"], report=page)


@pytest.mark.parametrize("count", [2, 3, 4, 5, 8, 30])
def test_the_interval_of_a_mean_is_students(count):
    values = np.random.default_rng(count).normal(50, 1, count)
    expected = stats.t.interval(0.95, count - 1, values.mean(), stats.sem(values))
    rows = np.stack([values, np.ones(count)], 1)
    assert interval(rows, lambda sums: sums[0] / sums[1]) == pytest.approx(expected, abs=0.01)


def test_the_speed_ups_interval_covers_the_true_one_19_times_in_20():
    """The draft is twice as fast, on prompts of unlike speed whose timings are noisy."""
    rng, covered = np.random.default_rng(0), []

    def answer(seconds):
        return Answer([], Speculation(tokens=50, seconds=seconds * rng.lognormal(0, 0.1)))

    for _ in range(400):
        rounds = [
            Round("all", 9, 0, answer(slow), [Lap(answer(slow / 2), np.ones(1), None)], 0)
            for slow in rng.uniform(1, 3, 8)
        ]
        low, high = draft_figures(rounds, 0, greedy=True).speedup_ci95
        covered.append(low < 2 < high)
    assert 0.92 < np.mean(covered) < 0.98


def test_best_goes_by_time_beyond_the_noise():
    def draft(name, speedup, low, prompts=9):
        return Fields(name=name, speedup=speedup, speedup_ci95=[low, 9], prompts=prompts)

    assert best_draft([draft("noisy", 1.5, 0.9), draft("sure", 1.2, 1.1)]) == "sure"
    assert best_draft([draft("slow", 0.7, 0.6), draft("once", 2, 2, prompts=1)]) is None


@pytest.mark.parametrize("lead, least, most", [(1, 0.95, 1), (1.2, 0, 0.02)])
def test_a_tie_goes_by_the_same_prompts_and_not_by_the_intervals(lead, least, most):
    """Some prompts suit every draft, which makes the drafts' own intervals overlap."""
    rng, tied = np.random.default_rng(0), []

    def lap(seconds):
        counts = Speculation(tokens=50, seconds=seconds * rng.lognormal(0, 0.05))
        return Lap(Answer([], counts), np.ones(1), None)

    for _ in range(200):
        rounds = [
            Round("all", 9, 0, lap(3).answer, [lap(slow / lead), lap(slow)], 0)
            for slow in rng.uniform(1, 3, 8)
        ]
        tied.append(leads(rounds, ["ours", "theirs"], "ours")["theirs"][0] <= 1)
    assert least <= np.mean(tied) <= most


@pytest.mark.parametrize(
    "tied, opening, words",
    [
        ([], "Use b: 1.50x", "beats a (1.40x) and c (1.10x)"),
        (["a"], "A tie. b", "gap to a (1.40x) is"),
    ],
)
def test_the_verdict_leads_with_the_winner_or_the_tie(tied, opening, words):
    drafts = [
        Fields(name=name, speedup=speedup, speedup_ci95=[1.05, 2], tokens_per_second=9)
        for name, speedup in zip("abc", (1.4, 1.5, 1.1), strict=True)
    ]
    plain = Fields(tokens_per_second=5)
    ahead = {name: [0.99 if name in tied else 1.01, 2] for name in "ac"}
    said = verdict(Fields(plain=plain, drafts=drafts, best="b", run=None, leads=ahead, prompts=8))
    assert said.startswith(opening) and words in said


@pytest.mark.parametrize("estimate, shown", [(1.234, ["1.23x"]), (0.99, []), (None, [])])
def test_llama_server_is_offered_with_its_speed_up_and_never_at_a_loss(estimate, shown):
    commands = {"draftsmith": "ours", "llama-server": "stock"}
    found = offered(Fields(commands=commands, llama_server_estimate=estimate))
    assert [where.split()[-1] for where, line in found.items() if line == "stock"] == shown
    assert "ours" in found.values()


def test_loops_are_recognised():
    assert loops([*range(20), *[1, 2, 3] * 12]) and not loops([*range(60), 1, 1, 1, 1])


@pytest.mark.parametrize(
    "draft, agreement, expected",
    [(0.1, 0.5, (1, 1.5 / 1.2)), (0.1, 1, (3, 4 / 2)), (0.5, 0, (1, 1 / 1.6))],
)
def test_llama_server_gets_the_length_that_its_own_costs_favour(draft, agreement, expected):
    assert best_length([2, 2.2, 3.6, 3.4, 5], 2 * draft, agreement) == pytest.approx(expected)


@pytest.mark.parametrize(
    "speedup, interval, words",
    [(1.8, [1.5, 2.1], "Use d:"), (1.8, [0, 8.5], "too few"), (1.04, [0.9, 1.2], "Use no draft")],
)
def test_a_large_gain_on_few_prompts_is_not_called_a_loss(speedup, interval, words):
    draft = Fields(name="d", prompts=2, speedup=speedup, speedup_ci95=interval, tokens_per_second=9)
    plain, best = Fields(tokens_per_second=5), best_draft([draft])
    assert words in verdict(Fields(plain=plain, drafts=[draft], best=best, run=None, leads={}))


@pytest.mark.parametrize("seconds, prompts, tokens", [(0, 4, 24), (1e4, 6, 40), (None, 6, 40)])
def test_short_of_time_answers_shrink_and_some_prompts_stay(gguf_of, seconds, prompts, tokens):
    questions, trial = (
        [Prompt([{"role": "user", "content": f"Count to {n}"}]) for n in range(6)],
        EvalConfig(max_tokens=40),
    )
    drafts = {"lookup": DraftSource.of("lookup", gguf_of(), 0)}
    report = measure(("t", gguf_of()), drafts, questions, trial, place(), seconds)
    assert (report.prompts, report.max_tokens) == (prompts, tokens)
