import json
import shutil

import numpy as np
import pytest
from filelock import FileLock

import distill
from distill.train import recipe
from distill.train.loss import divergence
from distill.train.trainer import Trainer
from distill.weights import Weights
from tests import tiny


def test_the_whole_job_on_a_real_model_raises_agreement(pretrained, tmp_path, command):
    out = tmp_path / "run"
    (prompts := tmp_path / "p.txt").write_text("Why do cats purr?\nList three uses of a brick.\n")
    code, shown, _ = command(
        "run",
        "--teacher",
        pretrained("smollm2-135m"),
        "--size",
        "36%",
        "--tokens",
        "9k",
        "--out",
        out,
        "--prompts",
        prompts,
    )
    assert code == 0 and "Verdict:" in shown and "--spec-type draft-simple" in shown
    report = json.loads((out / "report.json").read_text())
    train, own = report["run"]["stages"]["train"], report["drafts"][0]
    before, *after = (point["agreement"] for point in train["curve"])
    assert max(after) > before
    assert train["copying_gain"] > 1 and train["agreement"] > max(after)
    assert train["curve"][-1]["kl"] < 0.9 * train["curve"][0]["kl"]
    assert own["name"] == "draft.gguf" and own["agreement"] > 0.15
    assert (out / "report.html").read_text().count("<svg") == 4
    distill.export_gguf(out / "student", exact := tmp_path / "exact.gguf", quant="F32")
    tokens = list(range(300, 340))
    expected = tiny.transformers_logits(out / "student", tokens)
    assert tiny.error(tiny.llamacpp_logits(exact, tokens), expected) < 0.02
    # Rounding moves this student's logits by a tenth or two; it must not cost agreement.
    rows = np.load(out / "cache/00000.npy")[:500]
    rounded, unrounded = (
        tiny.llamacpp_logits(path, rows["token"].tolist()).argmax(1) == rows["top"][:, 0]
        for path in (out / "draft.gguf", exact)
    )
    assert rounded.sum() > 0.85 * unrounded.sum() > 30


@pytest.mark.parametrize("kind", ["llama3", "qwen2", "qwen3", "falcon-7b", "falcon-40b", "gpt2"])
def test_a_quantised_gguf_alone_is_enough(gguf_of, tmp_path, few_prompts, kind):
    teacher = gguf_of(kind, quant="Q8_0", template=None if kind == "gpt2" else tiny.CHATML)
    report = distill.run(
        teacher, size="30%", tokens="3k", out=tmp_path / "run", prompts=few_prompts, quant="Q4_0"
    )
    curve = report["run"]["stages"]["train"]["curve"]
    assert curve[-1]["kl"] < curve[0]["kl"]
    assert report["run"]["stages"]["export"]["types"].keys() == {
        "Q4_0",
        *["F32"] * (kind == "gpt2"),
    }
    assert distill.check_draft(teacher, tmp_path / "run/draft.gguf")["compatible"]
    assert not (tmp_path / "run/target.gguf").exists()


def test_align_starts_from_the_student_and_takes_the_targets_vocabulary(
    folder_of, gguf_of, tmp_path, few_prompts
):
    small = gguf_of("qwen2", num_hidden_layers=1, vocab_size=768)
    (data := tmp_path / "data.txt").write_text("Name a river.\nName a lake.\n")
    report = distill.run(
        folder_of(), method="align", student=small, tokens="3k", out=tmp_path / "run", data=[data],
        prompts=few_prompts, against=[gguf_of(seed=1)], target=gguf_of(quant="Q8_0"),
    )  # fmt: skip
    assert [d["name"] for d in report["drafts"]] == ["draft.gguf", str(gguf_of(seed=1)), "lookup"]
    start = tiny.transformers_logits(tmp_path / "run/untrained")
    assert tiny.error(start, tiny.llamacpp_logits(small)[:, :512]) < 0.01
    curve = report["run"]["stages"]["train"]["curve"]
    assert curve[-1]["kl"] < curve[0]["kl"]


def test_an_interrupted_run_ends_with_the_same_weights(folder_of, tmp_path, monkeypatch, command):
    arguments = ["run", "--teacher", folder_of(), "--tokens", "5k", "--out"]
    assert command(*arguments, tmp_path / "whole", "--until", "prune")[0] == 0
    shutil.copytree(tmp_path / "whole", tmp_path / "broken")
    assert command(*arguments, tmp_path / "whole", "--until", "train")[0] == 0
    step, steps = Trainer._step, []

    def interrupted_once(trainer, *rest):
        steps.append(trainer._position.step)
        if len(steps) == 12:
            raise KeyboardInterrupt
        return step(trainer, *rest)

    monkeypatch.setattr(Trainer, "_step", interrupted_once)
    assert command(*arguments, tmp_path / "broken", "--until", "train")[0] == 130
    assert command(*arguments, tmp_path / "broken", "--until", "train")[0] == 0
    assert 0 < steps[12] <= 11
    whole, broken = (
        json.loads((tmp_path / n / "run.json").read_text()) for n in ("whole", "broken")
    )
    assert whole["stages"]["train"]["curve"] == broken["stages"]["train"]["curve"]
    whole, broken = (tmp_path / n / "student/model.safetensors" for n in ("whole", "broken"))
    assert whole.read_bytes() == broken.read_bytes()


@pytest.mark.parametrize("rate", [5.0, float("nan")])
def test_training_that_goes_wrong_exports_the_best_weights(folder_of, tmp_path, monkeypatch, rate):
    monkeypatch.setattr(recipe, "for_pruned", lambda kl: recipe.Recipe(divergence, rate))
    distill.run(folder_of(), size="70%", tokens="3k", out=tmp_path, until="train")
    before, after = (
        Weights(tmp_path / name).read("0.q.weight") for name in ("untrained", "student")
    )
    assert np.array_equal(before, after)


def test_a_folder_belongs_to_one_run(folder_of, tmp_path):
    options = {"tokens": "2k", "out": tmp_path, "until": "generate"}
    distill.run(folder_of(), **options)
    with pytest.raises(distill.DistillError, match="started with seed 0, not 1"):
        distill.run(folder_of(), seed=1, **options)
    with pytest.raises(distill.DistillError, match="another teacher"):
        distill.run(folder_of(seed=1), **options)
    with FileLock(tmp_path / ".lock"), pytest.raises(distill.DistillError, match="another run"):
        distill.run(folder_of(), **options)
