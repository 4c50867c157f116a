"""Run folders that earlier releases really wrote are resumed and extended, with nothing patched."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
from safetensors import safe_open

import distill
from distill.data.prompts import built_in_prompts
from distill.formats.run import FORMAT
from distill.formats.rundir import run_text
from tests.release.stored import unpack
from tests.release.writing import COMMON, OPTIONS

METHODS = {
    1: ["prune", "align"],
    2: ["prune", "align"],
    3: ["prune", "align", "eagle3", "medusa"],
    4: ["prune"],
}
RUNS = [(release, method) for release, methods in METHODS.items() for method in methods]
STOPS = {"prune": ["generate", "prune", "checkpoint", "train", "export"], "eagle3": []}
STOPPED = [
    *((*run, stop) for run in RUNS if run[0] < 4 for stop in STOPS.get(run[1], ["checkpoint"])),
    (4, "prune", "checkpoint"),
]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def unpacked(release, method, stop):
    unpack(release, ".")
    return Path(f"{method}-{stop}").rename(method)


def read(path):
    return json.loads(path.read_text())


def contents(folder, *patterns):
    return {path: path.read_bytes() for pattern in patterns for path in folder.glob(pattern)}


def assert_it_drafts_exactly(report):
    own = report["drafts"][0]
    assert (own["name"], own["identical"]) == ("draft.gguf", 1)
    options = {"temperature": 0, "max_tokens": 12, "quiet": True, "prompt": "Hello"}
    draft = Path(report["run"]["folder"], "draft.gguf")
    drafted = distill.chat("teacher.gguf", draft, draft_max=2, **options)
    assert drafted["messages"] == distill.chat("teacher.gguf", **options)["messages"]
    assert drafted["timings"][0]["draft_n"] > 0


@pytest.mark.parametrize("release, method, stop", STOPPED)
def test_a_stopped_run_keeps_its_work_and_finishes(release, method, stop):
    out = unpacked(release, method, stop)
    done = read(out / "run.json")["stages"]
    kept = contents(out, "cache/*.npy", "untrained/*", "student/*", "draft.gguf")
    curve = []
    if stop == "checkpoint":
        record = safe_open(out / "checkpoint.safetensors", "np").metadata()["draftsmith"]
        curve = json.loads(record)["curve"]
        assert "train" not in done and len(curve) > 1

    report = distill.run(**OPTIONS[method], **COMMON, out=out)
    stages = report["run"]["stages"]
    assert {name: stages[name] for name in done} == done
    assert all(path.read_bytes() == data for path, data in kept.items())
    assert stages["train"]["curve"][: len(curve)] == curve != stages["train"]["curve"]
    assert report["run"]["method"] == method and read(out / "report.json") == report
    assert_it_drafts_exactly(report)


@pytest.mark.parametrize("release, method", RUNS)
def test_a_finished_run_is_shown_as_it_was_and_then_goes_further(release, method, command):
    out = unpacked(release, method, "eval")
    state, before = read(out / "run.json"), read(out / "report.json")
    for stages in (state["stages"], before["run"]["stages"]):
        del stages["eval"]["inputs"]  # Like the fingerprints, it is made anew.
    kept = contents(out, "cache/*", "student/*", "draft.gguf")
    flags = [f"--{name}={value}" for name, value in (OPTIONS[method] | COMMON).items()]
    code, shown, said = command("run", *flags, "--out", out)
    assert code == 0 and said.count("done earlier") == 5
    assert f"{before['drafts'][0]['speedup']:.2f}x" in shown
    assert_holds(read(out / "report.json"), before)
    assert_holds(read(out / "run.json"), state | {"format": FORMAT, "fingerprints": {}})
    assert all(path.read_bytes() == data for path, data in kept.items())

    report = distill.run(**OPTIONS[method], **COMMON | {"tokens": "2k"}, out=out)
    (first,), stages = report["run"]["rounds"], report["run"]["stages"]
    assert first["teacher_tokens"] == state["stages"]["generate"]["tokens"] < 1200
    assert first["trained_tokens"] == state["stages"]["train"]["tokens"]
    assert stages["generate"]["tokens"] > 1600 and stages["prune"] == state["stages"]["prune"]
    assert (out / "cache/00000.npy").read_bytes() == kept[out / "cache/00000.npy"]
    assert_it_drafts_exactly(report)


def test_text_that_came_in_parts_is_joined_and_completed():
    """This is how release 4 left a head's run, when it was stopped in the second part."""
    out = unpacked(3, "medusa", "checkpoint")
    shutil.copytree(out / "cache", out / ".refill-1")
    state, first = read(out / "run.json"), list(run_text(out).samples())
    text = state["stages"]["generate"]
    refills = {"wanted": 3 * text["tokens"], "earlier": 0, "scripts": 6, "parts": 1}
    text |= {"filled": True, "later_tokens": text["tokens"], "refills": refills}
    state["settings"]["tokens"] = refills["wanted"]
    (out / "run.json").write_text(json.dumps(state))
    options = OPTIONS["medusa"] | COMMON | {"tokens": refills["wanted"]}
    report = distill.run(**options, out=out)
    samples = [sample.tobytes() for sample in run_text(out).samples()]
    assert samples[: 2 * len(first)] == 2 * [sample.tobytes() for sample in first]
    assert report["run"]["stages"]["generate"]["tokens"] == run_text(out).written
    assert run_text(out).written >= refills["wanted"] and not list(out.glob(".refill*"))
    assert_it_drafts_exactly(report)


def assert_holds(new, old, path=""):
    """Every old value is still there. Only the run's clock has moved."""
    if isinstance(old, dict):
        for key in old.keys() - ({"seconds"} if path in ("", ".run") else set()):
            assert_holds(new[key], old[key], f"{path}.{key}")
    elif isinstance(old, list):
        for items in zip(new, old, strict=True):
            assert_holds(*items, f"{path}[]")
    else:
        assert new == old, path


@pytest.mark.parametrize("release", METHODS)
def test_an_old_run_is_known_by_samples_once_and_then_by_every_byte(release):
    out = unpacked(release, "prune", "checkpoint")
    resume = partial(distill.run, **OPTIONS["prune"], **COMMON, out=out, until="generate")
    config = Path("teacher/config.json")
    config.write_text((text := config.read_text()) + " ")
    with pytest.raises(distill.DistillError, match="another teacher"):
        resume()
    config.write_text(text)
    resume()
    resume()
    Path("teacher/generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    with pytest.raises(distill.DistillError, match="another teacher"):
        resume()


@pytest.mark.parametrize("change", ["prompts", "threads", "rival"])
def test_an_old_report_is_not_taken_for_another_measurement(change):
    out = unpacked(4, "prune", "eval")
    Path("other.txt").write_text("Name a long river.\nCount to ten.\n")
    os.utime("other.txt", (0, 0))
    changed = {
        "prompts": {"prompts": "other.txt"},
        "threads": {"threads": 1},
        "rival": {"against": ["small.gguf"]},
    }
    before, student = read(out / "report.json"), contents(out, "student/*", "draft.gguf")
    (out / "README.md").write_text(card := (out / "README.md").read_text() + "Mine.\n")
    report = distill.run(**OPTIONS["prune"], **COMMON | changed[change], out=out)
    assert report["plain"] != before["plain"]
    assert contents(out, "student/*", "draft.gguf") == student
    assert (out / "README.md").read_text() == card and (out / "README.new.md").exists()


@pytest.mark.parametrize("stop", ["checkpoint", "eval"])
def test_an_old_run_whose_data_reads_differently_keeps_its_text(stop, capsys, monkeypatch):
    """Its release dropped each row's `history`."""
    monkeypatch.setattr("distill.commands.run.built_in_prompts", lambda: built_in_prompts()[:2])
    out = unpacked(4, "data", stop)
    kept = contents(out, "cache/*.npy", "student/*", "draft.gguf")
    for notes in (1, 0):
        report = distill.run(**COMMON | OPTIONS["data"], out=out)
        assert capsys.readouterr().err.count("keeps the text that it has") == notes
    assert kept.items() <= contents(out, "cache/*.npy", "student/*", "draft.gguf").items()
    assert report["run"]["prompts"] == "other"  # Today's held-out rows may have been trained on.
    assert not [path for path in (out, *out.rglob("[!.]*")) if path.stat().st_mode & 0o77]


@pytest.mark.parametrize("change", ["a row more", "an older file", "no data"])
def test_an_old_run_notices_data_that_really_changed(change):
    out = unpacked(4, "data", "checkpoint")
    before, rows = contents(out, "run.json"), Path("rows.jsonl")
    other = '{"prompt": "Tell me about the moons of Saturn."}\n'
    rows.write_text(other + rows.read_text() * (change == "a row more"))
    if change == "an older file":
        os.utime(rows, (0, 0))
    data = {"data": []} if change == "no data" else {}
    with pytest.raises(distill.DistillError, match="another data"):
        distill.run(**COMMON | OPTIONS["data"] | data, out=out)
    assert contents(out, "run.json") == before


def test_an_old_run_without_data_takes_none():
    out = unpacked(4, "prune", "checkpoint")
    shutil.rmtree(out / "cache")  # Not even its text can tell.
    with pytest.raises(distill.DistillError, match="another data"):
        distill.run(**COMMON | OPTIONS["prune"], data=["rows.jsonl"], out=out)


def test_an_old_run_on_a_recording_goes_on_privately():
    out = unpacked(4, "recorded", "generate")
    kept = contents(out, "cache/*")
    assert distill.run(**COMMON | OPTIONS["recorded"], out=out, until="train")["run"]["stages"][
        "train"
    ]
    assert contents(out, "cache/*") == kept
    assert not [path for path in (out, *out.rglob("[!.]*")) if path.stat().st_mode & 0o77]


@pytest.mark.parametrize("key", ["settings", "stages", "plan", "rounds"])
def test_a_record_of_the_wrong_type_is_named(key):
    index = unpacked(3, "prune", "generate") / "run.json"
    index.write_text(json.dumps(read(index) | {key: "text"}))
    with pytest.raises(distill.DistillError, match=r"run\.json is damaged"):
        distill.run(**OPTIONS["prune"], **COMMON, out=index.parent)


def test_a_later_format_is_refused_and_left_alone():
    index = unpacked(3, "prune", "generate") / "run.json"
    index.write_text(text := json.dumps(read(index) | {"format": FORMAT + 1}))
    with pytest.raises(distill.DistillError, match="Upgrade"):
        distill.run(**OPTIONS["prune"], **COMMON, out=index.parent)
    assert index.read_text() == text
