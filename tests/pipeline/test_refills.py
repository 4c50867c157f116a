"""More text than the cache holds is written and trained on in parts."""

import pytest

import distill
from distill.formats.cache import Cache
from distill.formats.rundir import CHECKPOINT
from distill.train.trainer import Trainer
from tests.runs import interrupt_training

LIMIT = 2 << 20
OPTIONS = {"method": "eagle3", "tokens": "6k", "until": "train", "quant": "Q8_0"}


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr("distill.formats.cache.MOST_BYTES", LIMIT)


def head(run):
    return (run / "student/model.safetensors").read_bytes()


def test_all_the_text_is_trained_on_in_bounded_disk(folder_of, tmp_path, monkeypatch):
    append, step, sizes, written, trained, rates = Cache.append, Trainer._step, [], [], set(), []

    def appended(cache, samples, scripts):
        append(cache, samples, scripts)
        sizes.append(sum(file.stat().st_size for file in tmp_path.rglob("*.npy")))
        written.extend(sample["token"].tobytes() for sample in samples)

    def stepped(trainer, batches, loss, rate):
        trained.update(sample["token"].tobytes() for sample in trainer._samples)
        rates.append(rate)
        return step(trainer, batches, loss, rate)

    monkeypatch.setattr(Cache, "append", appended)
    monkeypatch.setattr(Trainer, "_step", stepped)
    run = distill.run(folder_of(), out=tmp_path, **OPTIONS)["run"]
    text = run["stages"]["generate"]
    assert text["refills"]["parts"] >= 2 and text["tokens"] + text["later_tokens"] > 5500
    assert LIMIT < max(sizes) <= run["plan"]["cache_bytes"] * 1.01 == 1.5 * LIMIT * 1.01
    assert len(set(written)) == len(written) == len(trained) + 1
    assert rates[8:] == sorted(rates[8:], reverse=True) and rates[-1] < 0.1 * max(rates)

    further = distill.run(folder_of(), out=tmp_path, **OPTIONS | {"tokens": "8k"})["run"]
    text = further["stages"]["generate"]
    assert text["tokens"] + text["later_tokens"] == pytest.approx(8000, abs=500)
    assert len(set(written)) == len(written)


def test_a_later_part_resumes_to_the_same_head(folder_of, tmp_path, monkeypatch):
    steps = interrupt_training(monkeypatch, at=0)
    distill.run(folder_of(), out=tmp_path / "whole", **OPTIONS)
    interrupt_training(monkeypatch, at=len(steps) * 2 // 3)
    with pytest.raises(KeyboardInterrupt):
        distill.run(folder_of(), out=tmp_path / "broken", **OPTIONS)
    assert list((tmp_path / "broken").glob(".refill-*"))
    distill.run(folder_of(), out=tmp_path / "broken", **OPTIONS)
    assert head(tmp_path / "broken") == head(tmp_path / "whole")


def test_a_lost_checkpoint_starts_from_the_first_part(folder_of, tmp_path, monkeypatch):
    interrupt_training(monkeypatch, at=25)
    with pytest.raises(KeyboardInterrupt):
        distill.run(folder_of(), out=tmp_path, **OPTIONS)
    assert list(tmp_path.glob(".refill-*"))
    (tmp_path / CHECKPOINT).write_bytes(b"lost")
    stages = distill.run(folder_of(), out=tmp_path, **OPTIONS)["run"]["stages"]
    assert stages["generate"]["tokens"] + stages["generate"]["later_tokens"] > 5500
    assert stages["train"]["tokens"] > 4 * 5500
