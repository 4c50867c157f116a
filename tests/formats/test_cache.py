import json

import numpy as np

from distill.formats.cache import ROW, Cache, Role


def test_more_text_never_holds_out_what_was_trained_on(tmp_path, monkeypatch):
    monkeypatch.setattr("distill.formats.cache._MOST_HELD_OUT", 2)
    cache, trained = Cache(tmp_path, ""), set()
    for shard in range(12):
        samples = np.zeros((50, 2), ROW)
        samples["role"], samples["token"] = Role.ANSWER, np.arange(50)[:, None] + 50 * shard
        cache.append(list(samples))
        now, held = ({int(sample["token"][0]) for sample in part} for part in cache.split())
        assert 2 <= len(held) <= 5 and not held & trained
        trained |= now


def test_a_large_format_1_cache_keeps_its_held_out_text(tmp_path):
    rows = np.zeros(7000, ROW)
    rows["role"], rows["token"] = Role.ANSWER, np.arange(7000)
    np.save(tmp_path / "00000.npy", rows)
    index = {"format": 1, "fingerprint": "", "written": 7000, "shards": [[1] * 7000]}
    (tmp_path / "index.json").write_text(json.dumps(index))
    for _ in range(2):
        held = [sample["token"][0] for sample in Cache(tmp_path, "").split()[1]]
        assert held[:260] == list(range(0, 7000, 27))
        Cache(tmp_path, "").append(list(rows[:500, None]))
