"""Each folder in `stored/` was written by one release, from a tiny random teacher.

Never rewrite one. A release that changes a format adds another.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from distill.cotrain.cotrainer import require_replaceable
from distill.decode import self_draft
from distill.formats import cache, run, rundir
from distill.train import checkpoint
from distill.util.files import read_json

STORED = Path(__file__).parents[1] / "stored"
RELEASES = sorted(index.parents[1] for index in STORED.glob("release-*/cache/index.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "run")


def test_every_earlier_format_is_stored():
    def run_format(folder):
        with tarfile.open(folder / "runs.tar.xz") as archive:
            return json.load(archive.extractfile("./prune-eval/run.json"))["format"]

    for today, format_of in (
        (run.FORMAT, run_format),
        (cache.FORMAT, lambda folder: read_json(folder / "cache/index.json")["format"]),
        (checkpoint.FORMAT, lambda folder: checkpoint.format_of(folder / rundir.CHECKPOINT)),
    ):
        assert set(map(format_of, RELEASES)) >= set(range(1, today))


def test_a_cache_is_read_and_added_to(stored):
    opened = cache.Cache(stored / "cache", "stored")
    assert opened.roll_back() is None
    opened.append([opened.samples()[0]])
    samples = cache.Cache(stored / "cache", "stored").samples()
    assert [sample["token"].tolist() for sample in samples] == [[0, 1], [2, 3], [4, 5], [0, 1]]
    assert all((s["top"] == range(32)).all() and (s["logprob"] == -0.5).all() for s in samples)


def test_a_checkpoint_loads(stored):
    checkpoint.verify(stored / rundir.CHECKPOINT)
    position, groups = checkpoint.load(stored / rundir.CHECKPOINT, set())
    assert (position.step, position.tokens, position.accumulate) == (7, 900, 1)
    assert groups("weights")["w"].tolist() == [[0, 1], [2, 3], [4, 5]]
    assert groups("best")["w"].sum() == 6


def test_a_self_drafts_layers_and_a_cotrained_draft_are_known():
    kept = STORED / "release-3/others"
    assert self_draft._stored(kept / "self.json", 4) == read_json(kept / "self.json")["skipped"]
    require_replaceable(kept)
