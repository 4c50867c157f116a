"""Planning for teachers that are not here, on machines that may not be."""

import json
import re
from itertools import pairwise
from random import Random
from types import SimpleNamespace

import pytest
from huggingface_hub import errors

import distill
from distill.decode.timing import Timings
from distill.eval.report import plan_tables
from distill.formats.plan import Plan, RunPrediction
from distill.models import hub
from distill.planner import latency
from distill.util import machine
from distill.util.units import parse_duration

# As their makers publish them.
PARAMETERS = {
    "falcon-180b": 178_557_088_768,
    "falcon-40b": 41_303_293_952,
    "falcon-7b": 6_921_720_704,
    "llama-3.1-70b": 70_553_706_496,
    "qwen2.5-72b": 72_706_203_648,
    "qwen3-32b": 32_762_123_264,
    "mistral-7b": 7_248_023_552,
}
GIB = 2**30


@pytest.fixture(autouse=True)
def asked_for(hub_with):
    """The hub has every model gated. Gives the files that were asked for."""

    def refuse(*_):
        raise errors.GatedRepoError("gated", response=SimpleNamespace(headers={}, request=None))

    return hub_with(["model.safetensors", "config.json"], refuse)


@pytest.fixture
def machine_with(monkeypatch):
    def set_room(memory, disk):
        monkeypatch.setattr(machine, "free_memory", lambda: memory * GIB)
        monkeypatch.setattr(machine, "free_disk", lambda path: disk * GIB)

    def timed(config, options):
        return Timings(1, [1.0] * 16, [0.05] * len(options)), 10

    monkeypatch.setattr(latency, "timed", timed)
    return set_room


def falcon(**options):
    return distill.plan_run("falcon-180b", **{"size": "7b"} | options)


@pytest.mark.parametrize("name", PARAMETERS)
def test_well_known_models_plan_without_the_hub(name):
    plan = distill.plan_run(name, size="8%", gpus="8xH100", tokens="10M")
    assert plan["teacher"]["parameters"] == PARAMETERS[name] and plan["fits"]
    student = plan["student"]
    assert student["parameters"] == pytest.approx(0.08 * PARAMETERS[name], rel=0.05)
    assert student["hidden"] % 256 == student["ffn"] % 256 == 0
    assert distill.plan_run(hub.SHORT_NAMES[name], size="8%", gpus="H200")["student"] == student


def test_falcon_on_a_node_stage_by_stage(command):
    plan = falcon(gpus="8xH100", tokens="50M")
    stages = {stage["stage"]: stage for stage in plan["stages"]}
    assert [*stages] == ["download", "convert", "generate", "prune", "train", "export", "eval"]
    assert stages["download"]["disk_bytes"] > 332 * GIB and stages["generate"]["tokens"] == 50e6
    assert plan["cache_bytes"] > 8 * GIB and plan["student"]["layers"] >= 20
    assert plan["seconds"] == pytest.approx(sum(stage["seconds"] for stage in stages.values()))
    assert plan["disk_bytes"] == max(stage["disk_bytes"] for stage in stages.values())
    assert not plan["machine"]["measured"] and {s["basis"] for s in plan["stages"]} == {"estimated"}
    shown = command("plan", "--teacher", "falcon-180b", "--size", "7b", "--gpus", "8 x h100")[1]
    assert "data sheet of 8xH100" in shown and "30 minutes are too few, so this plan is" in shown
    assert all(stage["how"] for name, stage in stages.items() if name != "download")


def test_all_gpus_score_what_the_sibling_writes_unless_the_teacher_is_told_to_write():
    plan, own = (falcon(gpus="8xH100", tokens="50M", writer=who) for who in ("auto", "teacher"))
    assert plan["writer"] == "tiiuae/falcon-7b" and not own.get("writer")
    assert plan["seconds"] < 8 * 3600 < own["seconds"] and plan["memory_bytes"] < 100 * GIB
    assert not distill.plan_run("mistral-7b", size="1b", tokens="5M", gpus="H100").get("writer")


@pytest.mark.parametrize("seed", range(40))
def test_any_plan_is_coherent(machine_with, monkeypatch, seed):
    rng = Random(seed)
    machine_with(memory=rng.choice([16, 64, 512, 2000]), disk=rng.choice([40, 300, 8000, 8000]))
    step, timed = 10 ** rng.uniform(-2, 2.5), []

    def time(config, options):
        timed.extend(option.candidate.shape.parameters for option in options if not option.ready)
        verify = [1 + rng.choice([0.02, 0.9]) * rows for rows in range(16)]
        return Timings(step, sorted(verify), [rng.uniform(0.02, 0.9) for _ in options]), 5 / step

    monkeypatch.setattr(latency, "timed", time)
    options = rng.choice([{}, {"budget": rng.choice(["30m", "5h", "72h"])}, {"tokens": "2M"}])
    options |= rng.choice([{}, {"size": "5%"}]) | rng.choice([{}, {}, {"gpus": "8xA100"}])
    plan = Plan.model_validate(distill.plan_run(rng.choice([*PARAMETERS]), **options))
    stages = {stage.stage: stage for stage in plan.stages}
    said = " ".join([*plan.why, plan_tables.conditions(plan), *plan_tables.stages_bases(plan)])

    assert not re.search(r"(?<![\d.])0(\.0*)? tokens a second", said)
    assert not ("likely to help" in said and "should give" in said)
    assert plan.fits or plan.ways_out
    assert stages["train"].seconds > 0 and stages["train"].tokens > 0
    runs = [row for row in plan.candidates if isinstance(row, RunPrediction)]
    assert plan.fits == any(not row.reasons for row in runs)
    for row in runs:
        if row.student.parameters in timed:  # Little text, at least, must have fitted beside it.
            assert row.disk_bytes - 2 * row.cache_bytes < 1.1 * machine.free_disk(None)
    budget = plan.proposed_budget or parse_duration(options.get("budget", "30m"))
    if plan.fits and "tokens" not in options and sum(s.seconds for s in plan.stages) < 1.1 * budget:
        assert stages["train"].tokens >= stages["generate"].tokens
    elif plan.fits and "budget" in options:
        assert "too little" in said


def test_a_long_run_is_shown_and_needs_a_yes(machine_with, asked_for, command, tmp_path):
    machine_with(memory=2000, disk=4000)
    arguments = "run", "--teacher", "falcon-180b", "--size", "7b", "--out", tmp_path
    code, shown, said = command(*arguments)
    assert code == 2 and "time is from" in shown and re.search(r"Give --budget \d+[hd]", said)
    questions = []
    with pytest.raises(distill.DistillError, match="not started"):
        distill.run("falcon-180b", size="7b", out=tmp_path, confirm=questions.append)
    assert re.fullmatch(r"Run it for \d+[hd]\?", *questions) and not [*tmp_path.iterdir()]
    code, _, said = command(*arguments, "--budget", "30m")
    assert code == 2 and "over --budget" in said and "Leave out --budget" in said


def test_more_gpus_train_sooner_in_less_memory_each():
    plans = [falcon(gpus=f"{count}xH100", tokens="10M") for count in (1, 4, 16)]
    assert [plan["fits"] for plan in plans] == [False, True, True]
    assert "memory on each GPU" in plans[0]["reasons"][0]
    for few, many in pairwise(plan["stages"][4] for plan in plans):
        assert many["seconds"] < few["seconds"] and many["gpu_bytes"] < few["gpu_bytes"]


def test_a_head_trains_beside_a_7b_on_a_card_of_16_gb():
    """Its states do not fit the disk, so the target reads them again. This one is even Q8_0."""
    plan = distill.plan_run("mistral-7b", method="eagle3", tokens="100M", gpus="1xRTX4090")
    (train,) = (stage for stage in plan["stages"] if stage["stage"] == "train")
    assert PARAMETERS["mistral-7b"] < train["gpu_bytes"] < 16e9


def test_a_slow_teacher_gets_more_of_the_budget_than_a_quick_student():
    stages = {
        stage["stage"]: stage
        for stage in falcon(gpus="8xH100", budget="2d", writer="teacher")["stages"]
    }
    assert stages["generate"]["seconds"] > 3 * stages["train"]["seconds"] > 0


@pytest.mark.parametrize("gpus", ["", "8x", "0xH100", "8xH1000", "eightxH100", "-1xA100"])
def test_unknown_gpus(gpus):
    with pytest.raises(distill.DistillError, match="like 8xH100"):
        falcon(gpus=gpus)


def test_a_small_machine_gets_the_plan_and_no_download(machine_with, asked_for, command, tmp_path):
    machine_with(memory=64, disk=80)
    arguments = "run", "--teacher", "falcon-180b", "--size", "7b", "--out", tmp_path / "run"
    code, shown, said = command(*arguments)
    assert code == 2 and "time is from" in shown and "80.0 GiB is free" in said
    assert all(way in said for way in ("quantised GGUF", "--teacher-url", "smaller --size"))
    assert not json.loads(command(*arguments, "--json")[1])["fits"]
    assert set(asked_for) == {"config.json"}
    assert not [*tmp_path.iterdir()]


def test_a_server_is_a_way_out(machine_with):
    machine_with(memory=64, disk=2000)
    assert "of memory" in falcon(size="1b")["reasons"][0]
    assert falcon(size="1b", teacher_url="http://teacher.invalid", until="export")["fits"]


def test_a_machine_that_is_large_enough_learns_how_to_gain_access(machine_with, command, tmp_path):
    machine_with(memory=2000, disk=4000)
    arguments = "--teacher", "falcon-180b", "--size", "7b", "--out", tmp_path, "--yes"
    code, _, said = command("run", *arguments)
    assert code == 2 and "huggingface.co/tiiuae/falcon-180B" in said and "hf auth login" in said


def test_a_guess_costs_more_the_more_bytes_its_weights_have():
    quants = ("Q2_K", "Q4_0", "Q5_K_M", "Q8_0", "F16", "F32")
    costs = [falcon(gpus="8xH100", quant=quant, size="7b")["cost"] for quant in quants]
    assert costs == sorted(set(costs))
