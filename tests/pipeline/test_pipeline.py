import json
import re
import shutil

import numpy as np
import pytest
import torch
from filelock import FileLock
from transformers import AutoModelForCausalLM

import distill
from distill.data.prompts import read_prompts
from distill.data.split import hold_out
from distill.formats.rundir import RunDir, run_text
from distill.llamacpp import Model
from distill.models.weights import Weights
from distill.train import checkpoint
from distill.train.loss import kl_loss, loss_of_logits
from tests import tiny
from tests.runs import interrupt_training


def test_the_whole_job_on_a_real_model_raises_agreement(pretrained, tmp_path, command, monkeypatch):
    # So short a text would hold out a single conversation, which is too little to judge by.
    monkeypatch.setattr("distill.formats.cache._HELD_OUT_EVERY", 6)
    out = tmp_path / "run"
    (prompts := tmp_path / "p.txt").write_text("Why do cats purr?\nList three uses of a brick.\n")
    code, shown, _ = command(
        "run",
        "--teacher",
        pretrained("smollm2-135m"),
        "--size",
        "36%",
        "--tokens",
        "15k",
        "--quant",
        "Q8_0",
        "--out",
        out,
        "--prompts",
        prompts,
    )
    assert code == 0 and "Verdict:" in shown
    report = json.loads((out / "report.json").read_text())
    train, own = report["run"]["stages"]["train"], report["drafts"][0]
    assert "--spec-type draft-simple" in own["commands"]["llama-server"]
    assert (own["commands"]["llama-server"] in shown) == (own["llama_server_estimate"] >= 1)
    before, *after = (point["agreement"] for point in train["curve"])
    assert max(after) > before
    assert train["copying_gain"] > 1 and train["agreement"] > max(after)
    assert train["curve"][-1]["kl"] < 0.9 * train["curve"][0]["kl"]
    # Two prompts fix agreement only to within 0.13, so the floor is on the held-out text.
    assert train["agreement"] > 0.2
    assert own["name"] == "draft.gguf" and own["agreement"] > report["drafts"][-1]["agreement"]
    assert (out / "report.html").read_text().count("<svg") == 7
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


@torch.no_grad()
def kl_from_the_cache(model, samples):
    total = 0
    for sample in samples:
        logits = model(torch.tensor([sample["token"].tolist()])).logits[0, sample["role"] > 0]
        rows = sample[sample["role"] > 0]
        top, logprob = (torch.tensor(rows[name].tolist()) for name in ("top", "logprob"))
        total += float(loss_of_logits(kl_loss, logits, top, logprob).sum())
    return total


@pytest.mark.parametrize("kind", ["llama3", "qwen2", "qwen3", "falcon-7b", "falcon-40b", "gpt2"])
def test_a_quantised_gguf_alone_is_enough(gguf_of, tmp_path, few_prompts, kind):
    teacher = gguf_of(kind, quant="Q8_0", template=None if kind == "gpt2" else tiny.CHATML)
    options = {"size": "30%", "tokens": "3k", "prompts": few_prompts, "quant": "Q4_0"}
    distill.run(teacher, out=(out := tmp_path / "run"), until="train", **options)
    # These few steps teach little about held-out text, but must fit the text that they saw.
    model, samples = (
        AutoModelForCausalLM.from_pretrained(out / "untrained"),
        run_text(out).split()[0],
    )
    before = kl_from_the_cache(model, samples)
    trained = checkpoint.load(out / "checkpoint.safetensors", set())[1]("weights")
    assert not model.load_state_dict(trained, strict=False).unexpected_keys
    assert kl_from_the_cache(model, samples) < 0.98 * before
    report = distill.run(teacher, out=out, **options)
    assert report["run"]["stages"]["export"]["types"].keys() == {
        "Q4_0",
        *["F32"] * (kind == "gpt2"),
    }
    assert distill.check_draft(teacher, tmp_path / "run/draft.gguf")["compatible"]
    assert not (tmp_path / "run/target.gguf").exists()


def test_a_falcon_of_80_layers_goes_through_every_stage(folder_of, tmp_path, few_prompts):
    teacher = folder_of("falcon-40b", num_hidden_layers=80, hidden_size=64)
    options = {"size": "10%", "tokens": "1k", "prompts": few_prompts, "quant": "Q8_0"}
    report = distill.run(teacher, out=tmp_path / "run", **options)
    spans = report["run"]["stages"]["prune"]["spans"]
    assert [layer for span in spans for layer in range(*span)] == list(range(80))
    whole, cut = Weights(teacher).shape, Weights(tmp_path / "run/draft.gguf").shape
    assert len(spans) == cut.layers < whole.layers
    assert cut.parameters == pytest.approx(0.1 * whole.parameters, rel=0.1)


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
    card = (tmp_path / "run/README.md").read_text()
    assert "--draft draft.gguf" in card and "initialise" in card and "prune" not in card
    assert not re.search(r"[\s'(]/\w", card)
    start = tiny.transformers_logits(tmp_path / "run/untrained")
    assert tiny.error(start, tiny.llamacpp_logits(small)[:, :512]) < 0.01
    curve = report["run"]["stages"]["train"]["curve"]
    assert curve[-1]["kl"] < curve[0]["kl"]


@pytest.mark.parametrize("method", ["prune", "eagle3"])
def test_an_interrupted_run_ends_with_the_same_weights(
    folder_of, tmp_path, monkeypatch, command, method
):
    arguments = ["run", "--teacher", folder_of(), "--method", method, "--tokens", "5k", "--out"]
    assert command(*arguments, tmp_path / "whole", "--until", "prune")[0] == 0
    shutil.copytree(tmp_path / "whole", tmp_path / "broken")
    assert command(*arguments, tmp_path / "whole", "--until", "train")[0] == 0
    steps = interrupt_training(monkeypatch, at=12)
    assert command(*arguments, tmp_path / "broken", "--until", "train")[0] == 130
    assert command(*arguments, tmp_path / "broken", "--until", "train")[0] == 0
    assert 0 < steps[12] <= 11
    whole, broken = (
        json.loads((tmp_path / n / "run.json").read_text()) for n in ("whole", "broken")
    )
    assert whole["stages"]["train"]["curve"] == broken["stages"]["train"]["curve"]
    whole, broken = (tmp_path / n / "student/model.safetensors" for n in ("whole", "broken"))
    assert whole.read_bytes() == broken.read_bytes()


def test_a_folder_belongs_to_one_run(folder_of, tmp_path):
    options = {"tokens": "2k", "out": tmp_path, "until": "generate"}
    distill.run(folder_of(), **options)
    with pytest.raises(distill.DistillError, match="started with seed 0, not 1"):
        distill.run(folder_of(), seed=1, **options)
    with pytest.raises(distill.DistillError, match="another teacher"):
        distill.run(folder_of(seed=1), **options)
    with FileLock(tmp_path / ".lock"), pytest.raises(distill.DistillError, match="another run"):
        distill.run(folder_of(), **options)


@pytest.mark.parametrize("method", ["prune", "eagle3"])
def test_a_finished_run_goes_on_with_more(folder_of, tmp_path, few_prompts, method):
    options = {"out": (out := tmp_path / "run"), "prompts": few_prompts, "quant": "Q8_0"}
    distill.run(folder_of(), method=method, tokens="2k", until="prune", **options)
    with pytest.raises(distill.DistillError, match="finish it, then give it more"):
        distill.run(folder_of(), tokens="5k", **options)
    first = distill.run(folder_of(), tokens="2k", **options)["run"]
    text, draft = (out / "cache/00000.npy").read_bytes(), (out / "draft.gguf").stat()
    shutil.rmtree(out / "untrained")  # it must go on from the trained student
    held_out = run_text(out).split()[1]

    second = distill.run(folder_of(), tokens="5k", **options)["run"]
    assert second["method"] == method and second["stages"]["generate"]["tokens"] > 4500
    assert [done["teacher_tokens"] for done in second["rounds"]] == [
        first["stages"]["generate"]["tokens"]
    ]
    assert second["seconds"] > first["seconds"] > second["rounds"][0]["seconds"]
    assert (out / "cache/00000.npy").read_bytes() == text
    assert (out / "draft.gguf").stat().st_mtime_ns > draft.st_mtime_ns
    assert "What more budget bought" in (out / "report.html").read_text()
    assert np.array_equal(run_text(out).split()[1][0], held_out[0])
    with pytest.raises(distill.DistillError, match="started with tokens 5000, not 2000"):
        distill.run(folder_of(), tokens="2k", **options)


def test_the_users_data_is_measured_on_rows_that_were_never_trained_on(gguf_of, tmp_path, command):
    rows = [f"Ticket {n} is late." for n in range(100, 115)]
    (data := tmp_path / "data.txt").write_text("\n".join(rows * 2))
    arguments = ["--teacher", gguf_of(), "--data", data, "--tokens", "6k", "--quant", "Q8_0"]
    code, shown, _ = command("run", *arguments, "--out", tmp_path / "run")
    assert code == 0 and "held-out rows of --data" in shown and "3 prompts" in shown
    assert re.search(r"predicted +[\d.]+x at agreement [\d.]+; measured [\d.]+x", shown)
    model = Model(gguf_of(), vocab_only=True)
    text = "".join(model.text(s["token"].tolist()) for s in run_text(tmp_path / "run").samples())
    held_out = {prompt.messages[0]["content"] for prompt in hold_out(read_prompts(data), None)}
    assert {row for row in rows if row not in text} == held_out and len(held_out) == 3


def test_a_sibling_is_pruned_and_takes_the_targets_vocabulary(folder_of, tmp_path):
    small = folder_of("qwen2", num_hidden_layers=3, intermediate_size=128, vocab_size=576)
    options = {"student": small, "size": "60%", "tokens": "2k", "until": "export", "quant": "Q8_0"}
    run = distill.run(folder_of(), out=tmp_path, **options)["run"]
    assert run["student"]["parameters"] == pytest.approx(0.6 * Weights(small).shape.parameters, 0.1)
    assert Weights(tmp_path / "draft.gguf").family.name == "qwen2"
    assert distill.check_draft(folder_of(), tmp_path / "draft.gguf")["compatible"]


def test_a_later_round_that_is_killed_after_saving_resumes_to_the_same_head(
    folder_of, tmp_path, monkeypatch
):
    options = {"method": "eagle3", "out": tmp_path, "until": "train"}
    distill.run(folder_of(), tokens="2k", **options)
    finish = RunDir.finish

    def killed(run, stage, results):
        if stage == "train":
            raise KeyboardInterrupt
        finish(run, stage, results)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunDir, "finish", killed)
        distill.run(folder_of(), tokens="4k", **options)
    saved = (tmp_path / "student/model.safetensors").read_bytes()
    shutil.rmtree(tmp_path / "student")
    distill.run(folder_of(), tokens="4k", **options)
    assert (tmp_path / "student/model.safetensors").read_bytes() == saved


def test_rows_too_long_to_measure_on_are_still_trained_on(folder_of, tmp_path, command):
    (data := tmp_path / "data.txt").write_text("".join(f"{n}{' zq' * 100}\n" for n in range(10)))
    arguments = ["--data", data, "--context", 256, "--tokens", "1k", "--until", "generate"]
    code, _, said = command("run", "--teacher", folder_of(), *arguments, "--out", tmp_path / "run")
    assert code == 0 and "built-in prompts are used" in said


def test_an_earlier_runs_student_writes_the_text(gguf_of, tmp_path):
    options = {"size": "50%", "tokens": "1k", "quant": "Q8_0"}
    distill.run(gguf_of(), out=(first := tmp_path / "first"), until="train", **options)
    made = distill.run(
        gguf_of(), writer=str(first), out=tmp_path / "r", until="generate", **options
    )
    written = made["run"]["stages"]["generate"]
    assert f"what {first / 'student'} wrote" in written["engine"] and written["tokens"] >= 1000
