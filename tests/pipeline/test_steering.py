"""`--config`, the metrics and the choice of a checkpoint, in whole runs."""

import json
from pathlib import Path

import numpy as np
import pytest

import distill
from distill.data.prompts import built_in_prompts
from distill.eval.audition import audition_prompts
from distill.methods.medusa.learner import MedusaLearner
from distill.train import learner
from distill.train.loss import cross_entropy
from tests import tiny
from tests.runs import interrupt_training, metrics_of

TRAIN = {"learning_rate": 0.004, "passes": 1.5, "batch_tokens": 100, "length": 64, "loss": "ce"}


def write_config(flags, train):
    lines = [f"{key} = {json.dumps(value)}" for key, value in flags.items()]
    lines += ["[train]", *(f"{key} = {json.dumps(value)}" for key, value in train.items())]
    (path := Path("config.toml")).write_text("\n".join(lines))
    return path


def test_each_setting_steers_training_and_a_resumed_run_is_held_to_it(
    small_run, command, monkeypatch
):
    learn, batches, losses = MedusaLearner.learn, [], []
    monkeypatch.setattr(MedusaLearner, "learn", lambda *a: batches.append(a[1]) or learn(*a))
    monkeypatch.setitem(learner.LOSSES, "ce", lambda *a: losses.append(1) or cross_entropy(*a))
    options = small_run | {"until": "train", "tokens": "2k"}
    interrupt_training(monkeypatch, at=7)
    assert command("run", "--config", write_config(options, TRAIN))[0] == 130
    code, _, said = command("run", "--config", write_config(options, TRAIN | {"passes": 2}))
    assert code == 2 and "was started with passes 1.5, not 2" in said
    result = distill.run(**options)["run"]["stages"]["train"]
    assert json.loads(Path("run/run.json").read_text())["settings"]["train"] == TRAIN
    assert result["settings"] == TRAIN | {"passes": pytest.approx(1.5, abs=0.15)}
    assert losses and max(len(sample) for batch in batches for sample in batch) == 64
    lines = metrics_of(Path("run"))
    assert [line["step"] for line in lines] == list(range(result["steps"] + 1))
    assert lines[1]["learning_rate"] == 0.004 / 8
    assert np.diff([line["tokens"] for line in lines]).mean() == pytest.approx(100, rel=0.2)


def test_a_larger_budget_adds_to_the_metrics(small_run):
    first = distill.run(**small_run, until="train")["run"]["stages"]["train"]
    before = metrics_of(Path("run"))
    second = distill.run(**small_run | {"tokens": 1500}, until="train")["run"]["stages"]["train"]
    lines = metrics_of(Path("run"))
    assert lines[: len(before)] == before and len(second["losses"]) == second["steps"]
    assert [line["step"] for line in lines] == list(range(first["steps"] + second["steps"] + 1))
    assert lines[-1]["tokens"] == first["tokens"] + second["tokens"]


def test_a_rate_that_is_far_too_high_is_lowered_until_it_works(small_run, capsys):
    train = {"learning_rate": 3, "batch_tokens": 100}
    result = distill.run(**small_run, train=train, until="train")["run"]["stages"]["train"]
    assert result["divergences"] == capsys.readouterr().err.count("goes back to step") > 0
    assert result["curve"][-1]["kl"] < result["curve"][0]["kl"] + 1


@pytest.mark.parametrize("data", [[], ["rows.jsonl"]])
def test_the_audition_judges_unless_the_user_gave_text(small_run, data):
    result = distill.run(**small_run, data=data, until="train")["run"]["stages"]["train"]
    for point in result["curve"]:
        assert 1 + point["agreement"] <= point["tokens_per_step"] <= 1 + 3 * point["agreement"]
        assert ("audition_tokens_per_step" in point) == (not data)
    assert not Path("run/audition").exists()


def test_the_auditions_prompts_are_not_measured_on():
    prompts = audition_prompts() + audition_prompts("more_prompts")
    measured = {turn["content"] for prompt in built_in_prompts() for turn in prompt.messages}
    assert len({*prompts} - measured) == len(prompts) == 48


def test_eval_sets_runs_side_by_side(small_run, command):
    for name, rate in (("slow", 0.0001), ("fast", 0.003)):
        distill.run(**small_run | {"out": name}, train={"learning_rate": rate}, until="export")
    Path("fast").chmod(0o700)
    drafts = "--draft", "slow", "--draft", "lookup", "--draft", "fast"
    short = "--limit", 2, "--max-tokens", 4, "--threads", 1, "--report", "both.html"
    code, shown, _ = command("eval", "--target", "teacher.gguf", *drafts, *short)
    rows = [line.split() for line in shown.splitlines()]
    assert code == 0 and ["training", "slow", "fast"] in rows
    assert ["learning_rate", "0.0001", "0.003"] in rows
    page = Path("both.html").read_text()
    assert "<td>learning_rate</td><td>0.0001</td><td>0.003</td>" in page
    for title in ("Training loss", "Held-out tokens a step", "Tokens a step on other prompts"):
        chart = page.partition(f"<h2>{title}</h2>")[2].partition("</section>")[0]
        assert chart.count("<polyline") == 2 and "slow" in chart and "fast" in chart
    assert not Path("both.html").stat().st_mode & 0o77


def test_prune_is_steered_and_watched_too(folder_of, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("distill.pipeline.prune_folder._TEXT_SHARE", 0.2 / 3600)
    Path("corpus.txt").write_text(tiny.TEXT[:9000] * 2)
    flags = {"teacher": str(folder_of()), "drop": [2], "tokens": "1k", "budget": "1h"}
    flags |= {"text": "corpus.txt", "out": "cut", "log-with": "tensorboard"}
    train = TRAIN | {"passes": 4, "batch_tokens": 64}
    monkeypatch.setattr("distill.pipeline.prune_folder._Stages._score", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        distill.prune_model(config=write_config(flags, train))
    monkeypatch.undo()
    monkeypatch.chdir(tmp_path)
    code, _, said = command("prune", "--config", write_config(flags, train | {"loss": "kl"}))
    assert code == 2 and "was started with loss ce, not kl" in said
    result = distill.prune_model(config=write_config(flags, {}))["training"]
    assert result["settings"] == train | {"passes": pytest.approx(4, abs=0.3)}
    assert [line["step"] for line in metrics_of(Path("cut"))] == list(range(result["steps"] + 1))
    files = [Path("cut/metrics.jsonl"), *Path("cut/logs").rglob("events.*")]
    assert len(files) > 1 and not any(file.stat().st_mode & 0o77 for file in files)
