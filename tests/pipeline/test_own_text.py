"""A run is planned, chosen and measured on the user's text, and leaves a file to publish."""

import json
import shutil
from random import Random

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import distill
from distill.data.languages import language_named
from distill.data.prompts import Prompt
from distill.data.split import Data
from distill.decode.cost import fastest
from distill.eval import audition
from distill.eval.report import verdict
from distill.export.tokenizer import tokenizer_of
from distill.formats.gguf_file import GGUFFile
from distill.formats.report import Gain, Report
from distill.formats.rundir import run_text
from distill.formats.samples import Role
from distill.generate.conversation import Write
from distill.generate.scripts import Scripts
from distill.generate.variations import Manner, varied
from distill.llamacpp import Model
from distill.templates.template import Template
from distill.util.privacy import is_private
from tests import tiny
from tests.runs import keep_last_weights

ASKED = [f"Order {n}: where is parcel {n * 7} of shelf {n % 5} now?\nBe brief." for n in range(30)]
QUICK = {"tokens": "2k", "quant": "F16", "context": 96}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "asked.jsonl"
    path.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in ASKED))
    return path


@pytest.fixture
def heard(monkeypatch):
    """Gets the prompts of each audition, in turn."""
    found, encoded = [], audition._encoded

    def noting(target, prompts, *rest):
        found.append({prompt.messages[-1]["content"] for prompt in prompts})
        return encoded(target, prompts, *rest)

    monkeypatch.setattr(audition, "_encoded", noting)
    return found


def test_a_head_is_tuned_on_the_users_prompts_and_shared_only_if_asked(
    gguf_of, data, heard, tmp_path, command
):
    target, base, out = gguf_of(), tmp_path / "base", tmp_path / "run"
    distill.run(target, method="eagle3", out=base, until="export", **QUICK)
    heard.clear()
    options = QUICK | {"student": base, "data": data, "out": out, "context": 128}
    report = Report.model_validate(distill.run(target, **options))
    plan, *choices = heard
    rows = Data([data], (), None, chooses=True)
    measured, apart = (
        {p.messages[0]["content"] for p in own} for own in (rows.held_out, rows.choosing)
    )
    assert len(plan) == 16 and plan < {*ASKED} - measured
    assert choices == [apart, apart] and len(apart) == 4 and not apart & measured
    texts = [Model(target).text(own["token"].tolist()) for own in run_text(out).samples()]
    assert not any(asked in text for asked in apart | measured for text in texts)
    assert (report.gain.start, report.gain.prompts, report.general_gain.start) == (
        str(base),
        6,
        str(base),
    )
    assert [line.split(",")[0] for line in verdict.gains(report)] == [
        "On your text",
        "On general text",
    ]
    assert not (out / "share").exists()

    shared = out / "share" / distill.run(target, share=True, **options)["run"]["shared"]
    assert shared.name.startswith("eagle3-") and not is_private(shared) and is_private(out)
    assert shared.read_bytes() == (out / "draft.gguf").read_bytes()
    card = (out / "share/README.md").read_text()
    assert f"-md {shared.name}" in card and "parcel" not in card and str(tmp_path) not in card
    # What starts from a private draft is private too.
    distill.run(target, student=out, out=tmp_path / "next", until="generate", **QUICK)
    assert is_private(tmp_path / "next")


def test_the_start_is_kept_if_training_harms_it(
    gguf_of, folder_of, tmp_path, monkeypatch, few_prompts
):
    """The trainer is made to keep its last weights, which are ruined."""
    keep_last_weights(monkeypatch)
    monkeypatch.setattr("distill.train.divergence._MARGIN", 1e9)
    monkeypatch.setattr("distill.decode.timing.Timings.speedup", lambda *_: 1.2)  # lookup's floor
    student = shutil.copytree(folder_of(), tmp_path / "shallow")
    student.chmod(0o755)  # A start that only its owner can read counts as private.
    tiny.edit(student / "config.json", num_hidden_layers=3)
    options = {"train": {"learning_rate": 1.0}, "prompts": few_prompts, "out": tmp_path / "run"}
    report = Report.model_validate(distill.run(gguf_of(), student=student, **options, **QUICK))
    trained, start = report.run.stages.export.tried
    assert start.agreement > trained.agreement and report.run.stages.export.start
    assert "is its start" in report.run.warning and report.gain.start == str(student)
    distill.export_gguf(student, tmp_path / "start.gguf", quant="F16")
    kept, came = (GGUFFile(tmp_path / name).tensors for name in ("run/draft.gguf", "start.gguf"))
    assert all(tensor.equals(came[name]) for name, tensor in kept.items())
    assert "2 prompts are too few to tell" in verdict.gains(report)[0]
    card = (tmp_path / "run/share/README.md").read_text()
    assert "lms import --copy draft-" in card and "Measured" not in card  # --prompts are private.


@given(st.lists(st.tuples(*[st.floats(0.01, 1)] * 2), min_size=1, max_size=6))
def test_a_tie_in_speed_goes_to_agreement_and_then_to_cost(figures):
    drafts = [audition.Result(None, agreement, cost, 1.2) for agreement, cost in figures]
    best = drafts[fastest(drafts)]
    assert all((best.agreement, -best.cost) >= (own.agreement, -own.cost) for own in drafts)
    assert fastest([*drafts, audition.Result(None, 0, 1, 1.25)]) == len(drafts)


@pytest.mark.parametrize(
    ("prompts", "interval", "said"),
    [
        (20, [1.1, 1.3], "0.50."),
        (20, [0.98, 1.03], "a tie."),
        (20, [0.8, 1.4], "FILE"),
        (3, [1.1, 1.3], "FILE"),
    ],
)
def test_a_gain_says_when_it_cannot_be_told(prompts, interval, said):
    figures = {"ratio": 1, "ratio_ci95": interval, "agreement": 0.6, "start_agreement": 0.5}
    assert verdict._gain("it", Gain(start="a", prompts=prompts, **figures)).endswith(said)


def test_a_run_in_a_language_moves_to_another_machine(folder_of, heard, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "distill.planner.own_text.translated",
        lambda _, texts, language, threads: [
            f"{language} {n}: {text[:9]}?" for n, text in enumerate(texts)
        ],
    )
    teacher = shutil.copytree(folder_of(), tmp_path / "mtp-tuned")
    (teacher / "README.md").write_text("---\nlicense: mit\nbase_model: maker/base\n---\n")
    monkeypatch.setattr("distill.models.lineage._search", lambda repo: {})
    options = QUICK | {"language": "de", "method": "medusa"}
    distill.run(teacher, out=tmp_path / "here", until="export", **options)
    assert len(heard) == 2 and all(text.startswith("German") for own in heard for text in own)
    model = tokenizer_of(teacher)
    texts = [model.text(own["token"].tolist()) for own in run_text(tmp_path / "here").samples()]
    assert all("German" in text for text in texts if "assistant" in text)

    out = shutil.move(tmp_path / "here", tmp_path / "there")
    monkeypatch.setattr("distill.llamacpp.devices.placement.describe", lambda: "a laptop")
    monkeypatch.setattr("distill.pipeline.pipeline.train", None)
    with pytest.raises(distill.DistillError, match="started with language German, not French"):
        distill.run(teacher, out=out, **options | {"language": "fr"})
    report = distill.run(teacher, out=out, **options)
    run = report["run"]
    assert (run["stages"]["export"]["machine"], run["prompts"]) == ("a laptop", "language")
    assert run["shared"] == "MTP-tuned-F16.medusa.draftsmith.gguf" and report["general_gain"]
    header = yaml.safe_load((out / "share/README.md").read_text().split("---")[1])
    assert (header["base_model"], header["license"]) == ("maker/base", "mit")


@pytest.mark.parametrize("given", ["de", "DE", "deu", "German", " german ", "Deutsch"])
def test_a_language_has_many_names(given):
    assert language_named(given) == "German"


def test_a_region_stays_and_an_unknown_language_is_refused():
    assert language_named("pt-br") == "Portuguese (Brazil)"
    with pytest.raises(distill.DistillError, match="like de or German"):
        language_named("../dutsch")


@given(st.integers(0, 999))
def test_a_variation_keeps_what_the_examples_share(gguf_of, seed):
    model = Model(gguf_of(), vocab_only=True)
    system = {"role": "system", "content": "You track parcels."}
    examples = [Prompt([system, {"role": "user", "content": text}]) for text in ASKED]
    start, gap, end = varied(Template(model), Manner(examples), frozenset(), Random(seed))
    asked = model.text(start).split("user\n")
    assert "You track parcels." in asked[0] and any(text.startswith(asked[1]) for text in ASKED)
    assert asked[1].startswith("O") and "brief" not in asked[1] and gap.role == Role.ASKED
    assert model.text(end).endswith("<|im_end|>\n<|im_start|>assistant\n")


def test_thirty_examples_fill_any_budget(gguf_of):
    model = Model(gguf_of(), vocab_only=True)
    examples = [*map(Prompt.of, ASKED)]
    scripts = Scripts(Template(model), examples, 0, 512, 512, manner=Manner(examples))
    made = [scripts[number].parts for number in range(10**6, 10**6 + 200)]
    alike = [parts for parts in made if "user\nO" in model.text(parts[0])]
    assert len(alike) >= 175 and all(isinstance(parts[1], Write) for parts in alike)
    assert sum(model.text(parts[2]).startswith("\nBe brief.") for parts in alike) > 150


def test_only_pairs_that_another_answer_has_are_shared():
    answers = [5, 6, 5, 6], [5, 7, 8, 9]
    samples = [audition._sample([1, 2], answer, frozenset()) for answer in answers]
    assert audition.shared_pairs(samples) == 2 / 8


def test_a_narrow_task_is_planned_with_a_higher_agreement(gguf_of, data, monkeypatch):
    def planned(share, **options):
        monkeypatch.setattr(audition, "shared_pairs", lambda samples: share)
        student = gguf_of(num_hidden_layers=1)
        return distill.plan_run(gguf_of(), student=student, **QUICK, **options)["agreement"]

    usual = planned(0.1, data=data)
    assert planned(0.6, data=data) == pytest.approx((1 + usual) / 2)
    assert planned(0.6) == planned(0.1)
