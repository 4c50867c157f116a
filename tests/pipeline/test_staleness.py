"""A repeated run notices a change to anything that it read, and loses nothing of the user's."""

import json
import math
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

import distill
from distill.data import split
from distill.data.prompts import Prompt
from distill.eval.report import card, markdown
from distill.formats.report import Report
from distill.methods.medusa.learner import MedusaLearner
from distill.train.recipe import Recipe
from distill.train.trainer import Trainer
from tests.runs import interrupt_training


def edit_weights(folder):
    weights = load_file(file := Path(folder, "model.safetensors"))
    save_file({name: w * 2 if w.dtype.kind == "f" else w for name, w in weights.items()}, file)


def test_an_edited_student_is_exported_and_a_swapped_draft_is_measured(small_run, capsys):
    first = distill.run(**small_run)
    draft = Path("run/draft.gguf").read_bytes()
    shutil.move("run", "moved")
    small_run["out"] = "moved"
    assert distill.run(**small_run)["plain"] == first["plain"]
    edit_weights("moved/student")
    second = distill.run(**small_run)
    assert Path("moved/draft.gguf").read_bytes() != draft
    assert second["run"]["stages"]["train"] == first["run"]["stages"]["train"]
    shutil.copy("small.gguf", "moved/draft.gguf")
    assert distill.run(**small_run)["drafts"][0]["kind"] != second["drafts"][0]["kind"]


def test_a_checkpoint_and_a_student_belong_to_their_start(small_run, monkeypatch):
    steps = interrupt_training(monkeypatch, at=4)
    with pytest.raises(KeyboardInterrupt):
        distill.run(**small_run)
    assert Path("run/checkpoint.safetensors").exists()
    edit_weights("run/untrained")
    distill.run(**small_run, until="train")
    assert steps[3:5] == [3, 0]
    edit_weights("run/untrained")
    with pytest.raises(distill.DistillError, match="untrained has changed"):
        distill.run(**small_run)
    shutil.rmtree("run/student")
    steps.append("again")
    distill.run(**small_run, until="train")
    assert steps[steps.index("again") + 1] == 0


def test_a_swapped_target_is_refused(small_run):
    options = small_run | {"teacher": "teacher", "until": "generate"}
    distill.run(**options)
    Path("run/target.gguf").unlink()
    shutil.copy("small.gguf", "run/target.gguf")
    with pytest.raises(distill.DistillError, match="is not the teacher"):
        distill.run(**options)
    Path("run/target.gguf").unlink()
    distill.run(**options)


def test_a_new_reading_of_the_same_files_goes_on_and_an_edit_does_not(
    small_run, monkeypatch, capsys
):
    Path("data").mkdir()
    (data := Path("data/rows.jsonl")).write_text('{"prompt": "One?"}\n{"prompt": "Two?"}\n')
    options = small_run | {"data": ["data"], "until": "generate"}
    text = distill.run(**options)["run"]["stages"]
    data.write_text(data.read_text() + "\n")  # The rows are the same.
    distill.run(**options)
    read = split.stream_prompts
    more = Prompt([{"role": "user", "content": "A row that was missed."}])
    monkeypatch.setattr(split, "stream_prompts", lambda source, **_: [*read(source), more])
    assert distill.run(**options)["run"]["stages"] == text
    assert capsys.readouterr().err.count("keeps the text that it has") == 1
    data.write_text(data.read_text().replace("Two", "Ten"))
    with pytest.raises(distill.DistillError, match="another data"):
        distill.run(**options)


def test_a_card_is_replaced_only_while_it_is_as_we_wrote_it(small_run):
    report = Report.model_validate(distill.run(**small_run))
    ours, new = Path("run/README.md"), Path("run/README.new.md")
    card.write_card(ours, report, "mit", None)
    assert 'license: "mit"' in ours.read_text() and not new.exists()
    for edit in (lambda text: text + "Mine.\n", lambda text: text.replace("mit", "other", 1)):
        ours.unlink()
        card.write_card(ours, report, "mit", None)
        ours.write_text(edited := edit(ours.read_text()))
        distill.run(**small_run)
        assert ours.read_text() == edited and "states no licence" in new.read_text()
    new.write_text(edited)
    distill.run(**small_run)
    assert ours.read_text() == new.read_text() == edited

    report.run.stages.train.kept = 1
    ours.unlink()
    card.write_card(ours, report, None, None)
    unsealed = markdown.SEAL.sub(
        "<!-- Written by draftsmith. As it once was. -->\n\n", ours.read_text()
    )
    for text, replaced in ((unsealed + "Mine.\n", False), (unsealed, True)):
        ours.write_text(text)
        card.adopt_card(ours, report, None, None)
        card.write_card(ours, report, "mit", None)
        assert ('license: "mit"' in ours.read_text()) == replaced


def test_a_loss_that_stays_not_finite_fails_the_run_and_a_repeat_goes_slower(
    small_run, command, monkeypatch
):
    step, rates, broken = Trainer._step, [], [True]

    def watched(trainer, batches, rate):
        if trainer._state.step == 3:
            rates.append(rate)
        return step(trainer, batches, rate)

    learn = MedusaLearner.learn
    monkeypatch.setattr(Trainer, "_step", watched)
    monkeypatch.setattr(
        MedusaLearner, "learn", lambda *a: learn(*a) * (math.nan if broken and rates else 1)
    )
    flags = [f"--{name}={value}" for name, value in small_run.items()]
    code, _, said = command("run", *flags)
    assert code == 2 and "training failed: the loss is not finite at step" in said
    assert not any(Path("run", name).exists() for name in ("student", "draft.gguf", "README.md"))
    broken.clear()
    assert command("run", *flags, "--until", "train")[0] == 0
    assert rates[-1] == pytest.approx(rates[0] / 2) and min(rates) < rates[0] / 10


@pytest.mark.parametrize("kept", [0, 1])
def test_an_untrained_draft_says_so_first(small_run, command, monkeypatch, kept):
    monkeypatch.setattr(Recipe, "kept", lambda self, curve, _: min(kept, len(curve) - 1))
    code, shown, _ = command("run", *(f"--{name}={value}" for name, value in small_run.items()))
    page = Path("run/report.html").read_text().partition("</h1>")[2].strip()
    text = Path("run/README.md").read_text().partition("# A draft for teacher.gguf")[2].strip()
    firsts = [own.splitlines()[0] for own in (shown, page, text)]
    assert code == 0 and ["untrained start" in line for line in firsts] == [not kept] * 3
    assert json.loads(Path("run/report.json").read_text())["run"]["stages"]["train"]["kept"] == kept
