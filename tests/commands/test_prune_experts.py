"""`distill prune --experts` and `--size`, held to transformers, and the report of a cut."""

import json
import subprocess
import sys
from functools import partial
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import distill
from distill.eval.comparing.expressions import value_of
from distill.eval.comparing.tasks import tasks
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import Model
from distill.llamacpp.layers.bypass import Bypass
from distill.pruning.choosing.experts import usage_of
from distill.pruning.texts import as_sample
from tests import tiny

prune = partial(distill.prune_model, compare=False, tokens="1k")
MANY = {"num_local_experts": 8}


def with_only(folder, kept, routers):
    """Gives transformers' logits, when its routers' other experts can't be chosen."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    masks = {}
    for name, weight in model.named_parameters():
        if name.endswith(routers):
            masks[id(weight)] = mask = torch.full((len(weight),), -1e9)
            mask[kept[name.split(".")[2]]] = 0
    assert len(masks) == len(kept)

    class Masking(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            is_router = function is torch.nn.functional.linear and id(arguments[1]) in masks
            return result + masks[id(arguments[1])] if is_router else result

    with torch.no_grad(), Masking():
        return model(torch.tensor([tiny.TOKENS])).logits[0].numpy()


@pytest.mark.parametrize("out", ["cut.gguf", "cut"])
@pytest.mark.parametrize(
    ("kind", "options", "routers"),
    [
        ("granite-moe", MANY, ("router.layer.weight", "router.weight")),
        ("qwen3-moe", {"num_experts": 8}, "mlp.gate.weight"),
    ],
)
def test_the_experts_that_stay_run_as_in_transformers(
    folder_of, gguf_of, tmp_path, kind, options, routers, out
):
    teacher = (gguf_of if "." in out else folder_of)(kind, **options)
    report = prune(teacher, path := tmp_path / out, experts=5)
    logits = (tiny.llamacpp_logits if "." in out else tiny.transformers_logits)(path)
    chosen = report["experts"]
    assert tiny.error(logits, with_only(folder_of(kind, **options), chosen["kept"], routers)) < 0.02
    assert chosen["kl"][chosen["ranking"]] == min(chosen["kl"].values()) > 0
    assert report["student"]["experts"] == 5 and {"REAP", "frequency", "random"} <= {*chosen["kl"]}


def test_groups_stay_equal_and_biases_and_shared_experts_go_along(converted, tmp_path):
    teacher = converted / "grouped.gguf"
    with pytest.raises(distill.DistillError, match="6 to 9, in steps of 3"):
        prune(teacher, tmp_path / "cut.gguf", experts=8)
    kept = prune(teacher, out := tmp_path / "cut.gguf", experts=9)["experts"]["kept"]
    assert list(kept) == ["1", "2", "3"]
    assert all(np.bincount(np.array(own) // 4).tolist() == [3] * 3 for own in kept.values())
    before, after = (GGUFFile(path).tensors for path in (teacher, out))
    bias, shared = "blk.2.exp_probs_b.bias", "blk.2.ffn_down_shexp.weight"
    assert after[bias].floats().tolist() == before[bias].floats()[kept["2"]].tolist()
    assert after[shared].equals(before[shared])


def test_an_experts_score_is_its_gate_times_its_outputs_size(folder_of, gguf_of):
    model = Model(gguf_of("qwen3-moe"))
    sample = as_sample(tiny.TEXT[:400], model)
    usage = usage_of(Bypass(model, 1), [sample], lambda *_: None)
    whole = transformers.AutoModelForCausalLM.from_pretrained(folder_of("qwen3-moe"))
    seen = []
    experts = whole.model.layers[2].mlp.experts
    hook = experts.register_forward_pre_hook(lambda _, given: seen.extend(given))
    with torch.no_grad():
        whole(torch.tensor([sample["token"].tolist()]))
        hook.remove()
        states, chosen, gates = seen
        sizes = [experts(states, chosen, gates * (chosen == n)).norm(dim=1).sum() for n in range(4)]
    assert usage.sizes[2] == pytest.approx(np.array(sizes), rel=0.03)
    assert usage.tokens[2] == pytest.approx(chosen.flatten().bincount().numpy(), abs=2)


@pytest.mark.parametrize("share", [0.85, 0.4])
def test_a_size_in_bytes_is_met_by_the_cut_with_the_least_loss(gguf_of, tmp_path, share):
    teacher = gguf_of("granite-moe", quant="Q8_0", **MANY)
    most = int(share * teacher.stat().st_size) >> 10
    report = prune(teacher, out := tmp_path / "cut.gguf", size=f"{most} KiB", repair=False)
    assert most / 2 < out.stat().st_size / 1024 <= most
    best = min(report["candidates"], key=lambda own: own["kl"])
    assert all(report["student"][key] == best[key] for key in ("layers", "experts"))
    assert len({own["layers"] for own in report["candidates"]}) > 1


def test_a_folders_size_is_chosen_among_layers_and_experts(folder_of, tmp_path):
    report = prune(folder_of("granite-moe", **MANY), tmp_path, size="70%")
    assert report["student"]["parameters"] <= 0.7 * report["teacher"]["parameters"]
    assert len(report["candidates"]) > 1 and np.isfinite(tiny.transformers_logits(tmp_path)).all()


def test_an_analysis_plots_each_experts_share(gguf_of, tmp_path, command):
    words = "--teacher", gguf_of("granite-moe", **MANY), "--analyse", "--out", tmp_path / "a.svg"
    assert "its best 4 experts" in command("prune", *words)[1]
    titles = [title.text for title in ElementTree.parse(tmp_path / "a.svg").findall(".//{*}title")]
    shares = [float(t.split()[-1][:-1]) for t in titles if t.startswith("layer 1, expert")]
    assert len(shares) == 8 and sum(shares) == pytest.approx(100, abs=0.5)


def test_the_report_has_a_rival_and_keeps_the_users_text_out_of_the_card(gguf_of, tmp_path):
    (data := tmp_path / "secret.txt").write_text("".join(f"<b>zebra</b> {n}\n" for n in range(20)))
    script = "import sys; sys.modules['torch'] = None; from distill.cli import main; main()"
    words = ["--teacher", gguf_of("granite-moe", quant="Q8_0", **MANY), "--experts", "5"]
    words += ["--data", data, "--tokens", "1k", "--out", tmp_path / "cut.gguf", "--json"]
    done = subprocess.run([sys.executable, "-c", script, "prune", *words], capture_output=True)
    report, folder = json.loads(done.stdout), tmp_path / "cut.report"
    assert report == json.loads((folder / "prune.json").read_text())
    teacher, cut, rival = (report["comparison"][name] for name in ("teacher", "cut", "rival"))
    assert list(cut["texts"]) == ["prose", "code", "chat", "your prompts", "all"]
    assert rival["bytes"] <= 1.02 * cut["bytes"] < teacher["bytes"]
    assert teacher["texts"]["all"]["kl"] < 1e-4 < rival["texts"]["all"]["kl"]
    low, high = cut["texts"]["prose"]["kl_ci95"]
    assert low < cut["texts"]["prose"]["kl"] < high
    page, card = ((folder / name).read_text() for name in ("prune.html", "README.md"))
    assert (
        "&lt;b&gt;zebra" in page
        and "<b>zebra" not in page
        and "A smaller quantisation beats" in page
    )
    assert "zebra" not in card and str(tmp_path.parent) not in card and "prose" in card
    assert {file.stat().st_mode & 0o777 for file in folder.iterdir()} == {0o600}


def test_a_folder_that_is_not_a_report_of_ours_stays(gguf_of, tmp_path):
    (tmp_path / "cut.report").mkdir()
    (tmp_path / "cut.report/README.md").write_text("mine")
    with pytest.raises(distill.DistillError, match="not a report of ours"):
        prune(gguf_of(), tmp_path / "cut.gguf", layers=3)


def test_tasks_are_marked_by_value():
    by_opening = {task.opening: task for task in tasks()}
    perimeter = by_opening["```python\ndef perimeter(width, height):\n    return"].is_right
    assert perimeter(" 2 * width + height * 2  # both") and not perimeter(" 2 * width + height")
    for task in by_opening.values():
        assert not task.is_right("")
        if task.kind == "sums":
            value = eval(task.opening[:-1])
            assert task.is_right(f" **{value}**.") and not task.is_right(f" {value}0")


@pytest.mark.parametrize(
    "source",
    [
        "__import__('os').getpid()",
        "n.real",
        "9**9**9",
        "[0] * 10**8",
        "(" * 500,
        "sum([[1]], n)",
        "\0",
    ],
)
def test_nothing_that_a_model_writes_is_run(source):
    assert value_of(source, {"n": 3}) is None


@given(
    st.recursive(
        st.sampled_from(["a", "b", "2", "items[1]", "len(items[:2])"]),
        lambda part: st.builds(
            str.format,
            st.sampled_from(["({} + {})", "({} * {})", "max({}, -{})", "({} < {})"]),
            part,
            part,
        ),
        max_leaves=6,
    )
)
def test_an_expression_has_pythons_value(source):
    names = {"a": 3, "b": -5, "items": [4, 7, 1]}
    assert value_of(source, names) == eval(source, dict(names))
