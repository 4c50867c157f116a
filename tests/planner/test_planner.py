import json
import re
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distill
from distill.decode import cost
from distill.decode.timing import Timings
from distill.formats.quant import QUANTS
from distill.llamacpp import Model, open_slot
from distill.models import small
from distill.models.weights import Weights
from distill.planner import latency
from distill.planner.dummy_model import dummy_model, reduced
from distill.util import machine
from tests import tiny

FLAT, STEEP = [1.0] * 16, list(np.arange(1.0, 17))


@pytest.fixture
def timed(monkeypatch):
    """Plans on a machine where each method's guesses cost what is given."""

    def plan(teacher, costs, verify=FLAT, **options):
        def time(config, options):
            names = ("stock" if o.ready else o.candidate.method.name for o in options)
            return Timings(0.1, verify, [costs.get(name, 5) for name in names]), 100

        monkeypatch.setattr(latency, "timed", time)
        return distill.plan_run(teacher, **options)

    return plan


@pytest.fixture
def with_sibling(folder_of, monkeypatch):
    monkeypatch.setattr(small, "sibling_of", lambda _: str(folder_of(num_hidden_layers=2)))
    return folder_of()


def test_a_config_alone_is_enough_and_torch_is_not_needed(folder_of, tmp_path):
    shutil.copy(folder_of() / "config.json", tmp_path)
    script = "import sys; sys.modules['torch'] = None; from distill.cli import main; main()"
    command = [sys.executable, "-c", script, "plan", "--teacher", tmp_path, "--json"]
    plan = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (plan["format"], plan["fits"], plan["reasons"], plan["seconds"]) == (1, True, [], 1800)
    assert (plan["teacher"]["family"], plan["teacher"]["layers"]) == ("llama", 4)
    assert {row["method"] for row in plan["candidates"]} == {"eagle3", "dspark", "prune"}
    assert plan["speedup"] == max(row["speedup"] for row in plan["candidates"])
    assert 0 < plan["cache_bytes"] < plan["disk_bytes"]
    assert list(tmp_path.iterdir()) == [tmp_path / "config.json"]


@pytest.mark.parametrize("method", ["eagle3", "dspark", "align", "prune"])
def test_the_method_that_is_cheap_here_wins(timed, with_sibling, method):
    plan = timed(with_sibling, {method: 0.02}, budget="3h")
    assert plan["method"] == method and plan["why"][0].startswith(method)


def test_a_short_run_trains_a_sibling_only_if_it_is_named_or_has_the_users_text(
    timed, with_sibling, folder_of, few_prompts
):
    costs = {"align": 0.02, "stock": 0.02, "eagle3": 0.1}
    plan = timed(with_sibling, costs)
    assert plan["method"] == "eagle3" and "may not need a run" in plan["why"][1]
    for options in ({"student": folder_of(num_hidden_layers=2)}, {"data": few_prompts}):
        assert timed(with_sibling, costs, **options)["method"] == "align"


def test_it_says_when_no_run_is_needed(timed, with_sibling):
    assert "may not need a run" in timed(with_sibling, {"stock": 0.02})["why"][1]
    assert "No draft model" in timed(with_sibling, {"eagle3": 0.02}, STEEP)["why"][-1]


def test_a_size_alone_means_a_standalone_student(timed, with_sibling):
    plan = timed(with_sibling, {"eagle3": 0.02}, size="40%")
    assert (plan["method"], plan["source"]) == ("prune", str(with_sibling))
    assert plan["student"]["parameters"] == pytest.approx(0.4 * plan["teacher"]["parameters"], 0.1)


@pytest.mark.parametrize("kind", ["qwen2", "falcon-7b", "gpt2"])
def test_it_says_when_only_our_decoder_runs_a_head(folder_of, kind):
    plan = distill.plan_run(folder_of(kind), method="eagle3")
    assert plan["method"] == "eagle3" and "Only our decoder will run it" in plan["why"][1]


@pytest.mark.parametrize("method", ["auto", "eagle3"])
def test_a_family_without_hidden_states_gets_another_method(
    folder_of, command, monkeypatch, method
):
    monkeypatch.setattr("distill.methods.head.UNSEEN_LAYERS", {"qwen2"})
    code, shown, _ = command("plan", "--teacher", folder_of("qwen2"), "--method", method)
    assert code == 0 and re.search(r"DSpark draft is ruled out\..* (prune|medusa) at", shown)
    assert "EAGLE-3 head is ruled out" in shown


def test_auto_weighs_medusa_only_where_no_other_head_suits(timed, folder_of, monkeypatch):
    plan = partial(timed, folder_of(), {"medusa": 0.02, "eagle3": 0.1})
    assert (plan()["method"], plan(method="medusa")["method"]) == ("eagle3", "medusa")
    monkeypatch.setattr("distill.methods.head.UNSEEN_LAYERS", {"llama"})
    assert plan()["method"] == "medusa"


def test_auto_weighs_medusa_where_no_other_head_fits(timed, folder_of, tmp_path, monkeypatch):
    config = json.loads((folder_of() / "config.json").read_text())
    config |= {"hidden_size": 4096, "num_attention_heads": 32, "head_dim": 128}
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = partial(timed, tmp_path, {"medusa": 0.02}, tokens="100k")
    medusa, *others = (plan(method=name)["memory_bytes"] for name in ("medusa", "eagle3", "dspark"))
    assert medusa < min(others)
    monkeypatch.setattr(machine, "free_memory", lambda: (medusa + min(others)) // 2)
    assert plan()["method"] == "medusa"


def test_a_plan_that_does_not_fit_says_why(folder_of, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 1000)
    plan = distill.plan_run(folder_of())
    assert not plan["fits"] and "of memory" in plan["reasons"][0]


@pytest.mark.parametrize("kind", tiny.CONFIGS)
def test_a_reduced_dummy_model_of_every_family_runs(folder_of, tmp_path, kind):
    weights = Weights(folder_of(kind))
    shape = reduced(weights.shape, 150_000)
    assert shape.parameters < weights.shape.parameters / 2
    model = Model(dummy_model(weights.family, shape, QUANTS["Q4_K_M"].type, tmp_path))
    context = open_slot(model, 8, 1)
    context.context.taps.watch(last := [context.context.taps.final])
    assert context.feed([1, 2], 2).shape == (2, tiny.VOCAB)
    assert context.states.at(last, 0, 2).any(1).all()  # Medusa heads would skip their work.


@given(st.floats(0, 0.5), st.floats(0, 1), st.floats(0.05, 0.9))
def test_predictions_lie_between_plain_decoding_and_the_ceiling(slope, draft, agreement):
    verify = (1 + slope * np.arange(16)).tolist()
    speedup = cost.expected_speedup(verify, draft, agreement)
    assert 1 <= speedup <= cost.ceiling(verify) == pytest.approx(16 / verify[-1])
    assert cost.expected_speedup(verify, draft + 0.1, agreement) <= speedup + 1e-9
    assert cost.expected_speedup(verify, draft, agreement + 0.1) >= speedup - 1e-9


def test_a_target_of_another_shape_gets_no_head(folder_of, gguf_of):
    plan = distill.plan_run(folder_of(), target=gguf_of(hidden_size=64))
    assert plan["method"] == "prune" and "another shape" in plan["why"][0]
