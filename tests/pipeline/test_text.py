"""A run's text: its states read again, its reuse by other runs, and a corpus."""

import json

import numpy as np
import pytest

import distill
from distill.formats.rundir import run_text
from distill.generate.reading import Reader
from distill.llamacpp import Model, open_slot
from distill.pipeline import generate
from distill.planner.duration import Schedule
from tests import tiny
from tests.runs import interrupt_training

HEAD = {"method": "eagle3", "tokens": "3k", "until": "train", "quant": "Q8_0", "threads": 1}


def texts(run):
    return [sample["token"].tobytes() for sample in run_text(run).samples()]


def weights(run):
    return (run / "student/model.safetensors").read_bytes()


@pytest.fixture
def readings(monkeypatch):
    """Lists the samples whose states the teacher reads."""
    states, read = Reader.states, []
    monkeypatch.setattr(
        Reader, "states", lambda self, own: read.append(own["token"].tobytes()) or states(self, own)
    )
    return read


@pytest.fixture(scope="module")
def first(gguf_of, tmp_path_factory):
    distill.run(gguf_of(), out=(out := tmp_path_factory.mktemp("first") / "run"), **HEAD)
    return out


@pytest.fixture
def no_writing(monkeypatch):
    monkeypatch.setattr(generate, "fill_cache", lambda *_, **__: pytest.fail("it wrote"))


def test_states_that_do_not_fit_are_read_again_and_it_resumes_exactly(
    gguf_of, first, tmp_path, monkeypatch, readings
):
    monkeypatch.setattr(Schedule, "states_limit", limit := 600_000)
    steps = interrupt_training(monkeypatch, at=0)
    run = distill.run(gguf_of(), out=tmp_path / "whole", **HEAD)["run"]
    (states,) = (tmp_path / "whole/cache").glob("states-*")
    assert limit / 3 < states.stat().st_size <= limit and len(readings) > 2 * len(set(readings))
    kept = json.loads((first / "run.json").read_text())["stages"]["train"]["curve"][-1]
    assert run["stages"]["train"]["curve"][-1]["kl"] == pytest.approx(kept["kl"], 0.1)
    interrupt_training(monkeypatch, at=len(steps) * 2 // 3)
    with pytest.raises(KeyboardInterrupt):
        distill.run(gguf_of(), out=tmp_path / "broken", **HEAD)
    distill.run(gguf_of(), out=tmp_path / "broken", **HEAD)
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")


@pytest.mark.parametrize("made", [{}, {"method": "medusa"}, {"method": "prune", "size": "50%"}])
def test_any_method_trains_on_an_earlier_runs_text(
    gguf_of, first, tmp_path, no_writing, readings, made
):
    options = HEAD | made | {"tokens": run_text(first).written}
    run = distill.run(gguf_of(), out=tmp_path, data=[first], **options)["run"]
    assert texts(tmp_path) == texts(first) and run["stages"]["train"]["tokens"] > 3000
    assert run["stages"]["generate"]["reused_tokens"] == run["stages"]["generate"]["tokens"]
    assert (tmp_path / "cache/00000.npy").samefile(first / "cache/00000.npy")
    again = [sample for sample in readings if sample in texts(first)]
    assert len(again) == len(set(again)) and bool(again) == (made == {"method": "medusa"})
    assert made or weights(tmp_path) == weights(first)


@pytest.mark.parametrize("tokens", [1500, 6000])
def test_the_teacher_writes_only_what_is_lacking(gguf_of, first, tmp_path, tokens):
    options = HEAD | {"tokens": tokens, "until": "generate"}
    text = distill.run(gguf_of(), out=tmp_path, data=first, **options)["run"]["stages"]["generate"]
    assert text["tokens"] == pytest.approx(tokens, abs=600)
    assert text["reused_tokens"] == min(text["tokens"], run_text(first).written)
    ours, theirs = texts(tmp_path), texts(first)
    assert ours[: len(theirs)] == theirs[: len(ours)] and len(set(ours)) == len(ours)


def test_another_teacher_scores_the_text_anew_and_another_vocabulary_is_refused(
    gguf_of, first, tmp_path, no_writing
):
    options = HEAD | {"tokens": run_text(first).written, "until": "generate", "data": [first]}
    distill.run(other := gguf_of(seed=1), out=tmp_path / "a", **options)
    assert texts(tmp_path / "a") == texts(first)
    sample = run_text(tmp_path / "a").samples()[0]
    logits = open_slot(Model(other), 512, 1).feed(sample["token"].tolist())[0]
    assert sample["top"][-1, 0] == logits.argmax()
    with pytest.raises(distill.DistillError, match="vocabulary is not known"):
        distill.run(gguf_of(foreign=True), out=tmp_path / "b", **options)


def test_a_private_run_leaves_a_public_one_open_and_a_private_source_closes_it(
    gguf_of, first, tmp_path
):
    (rows := tmp_path / "rows.txt").write_text("What is a river?\nWhy is the sky blue?\n")
    options = HEAD | {"until": "generate", "tokens": "4k"}
    for name, data in (("a", [first]), ("b", [first, rows]), ("c", [tmp_path / "b"])):
        distill.run(gguf_of(), out=tmp_path / name, data=data, **options)
    runs = first, *(tmp_path / name for name in "abc")
    is_open = [bool((run / "cache/00000.npy").stat().st_mode & 0o44) for run in runs]
    assert is_open == [True, True, False, False]


@pytest.mark.parametrize("weight", [0.5, 1])
def test_a_corpus_is_scored_and_mixed_by_weight(gguf_of, tmp_path, weight):
    (corpus := tmp_path / "corpus.txt").write_text(tiny.TEXT * 3)
    options = HEAD | {"text": corpus, "text_weight": weight, "out": tmp_path / "run"}
    for tokens in (4000, 7000):
        stages = distill.run(gguf_of(), **options | {"tokens": tokens})["run"]["stages"]
        share = stages["generate"]["corpus_tokens"] / stages["generate"]["tokens"]
        assert weight <= share + 0.05 < weight + 0.3 and stages["train"]["tokens"] > tokens
    model = Model(gguf_of(), vocab_only=True)
    scored = [s["token"] for s in run_text(tmp_path / "run").samples() if s["role"].all()]
    read = model.text([token for token in np.concatenate(scored).tolist() if token != model.bos])
    assert "".join(3 * tiny.TEXT.split()).startswith("".join(read.split()))
    assert not (tmp_path / "run").stat().st_mode & 0o77
    corpus.write_text(tiny.TEXT[1:])
    with pytest.raises(distill.DistillError, match="another text"):
        distill.run(gguf_of(), **options | {"tokens": 7000})
