"""Each folder in `stored/` was written by one release, from a tiny random teacher.

Never rewrite one. A release that changes a format adds another.
"""

import shutil
from pathlib import Path

import pytest

from distill.cli.display import show_report
from distill.cotrain.cotrainer import require_replaceable
from distill.decode import self_draft
from distill.eval.report.page import write_page
from distill.formats import cache, rundir
from distill.train import checkpoint
from distill.util import timed_choices as choices
from distill.util.files import read_json

STORED = Path(__file__).parents[1] / "stored"
RELEASES = sorted(STORED.glob("release-*"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "run")


def test_the_last_release_has_todays_formats():
    last = RELEASES[-1]
    assert read_json(last / "run.json")["format"] == rundir.FORMAT
    assert read_json(last / "cache/index.json")["format"] == cache.FORMAT
    assert checkpoint.format_of(last / rundir.CHECKPOINT) == checkpoint.FORMAT


def test_a_run_opens_with_all_that_it_held(stored):
    before = read_json(stored / "run.json")
    with rundir.RunDir.open(stored, before["settings"], before["fingerprints"], 0, {}) as run:
        assert tuple(run.stages) == rundir.STAGES and run.state["rounds"] == []
    after = read_json(stored / "run.json")
    assert all(after[key] == before[key] for key in before.keys() - {"format", "seconds"})


def test_a_cache_is_read_and_added_to(stored):
    opened = cache.Cache(stored / "cache", "stored")
    assert opened.roll_back() is None
    opened.append(opened.samples()[:1])
    samples = cache.Cache(stored / "cache", "stored").samples()
    assert [sample["token"].tolist() for sample in samples] == [[0, 1], [2, 3], [4, 5], [0, 1]]
    assert all((s["top"] == range(32)).all() and (s["logprob"] == -0.5).all() for s in samples)


def test_a_checkpoint_loads(stored):
    checkpoint.verify(stored / rundir.CHECKPOINT)
    position, groups = checkpoint.load(stored / rundir.CHECKPOINT, set())
    assert (position.step, position.tokens, position.accumulate) == (7, 900, 1)
    assert groups["weights"]["w"].tolist() == [[0, 1], [2, 3], [4, 5]]
    assert groups["best"]["w"].sum() == 6


def test_a_report_is_shown(stored, capsys):
    report = read_json(stored / "report.json")
    write_page(report, stored / "report.html")
    show_report(report)
    speedup = f"{report['drafts'][0]['speedup']:.2f}"
    assert speedup in capsys.readouterr().out and speedup in (stored / "report.html").read_text()


def test_choices_and_a_cotrained_draft_are_known(tmp_path, monkeypatch):
    kept = STORED / "release-3/others"
    assert self_draft._stored(kept / "self.json", 4) == read_json(kept / "self.json")["skipped"]
    shutil.copytree(kept, tmp_path / "choices")
    monkeypatch.setenv("DISTILL_CACHE", str(tmp_path))
    monkeypatch.setattr(choices, "digest", lambda *_: "choice")
    assert choices.remembered("which", ["a", "b"], lambda: 0) == 1
    require_replaceable(kept)
