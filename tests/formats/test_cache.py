import json
import os

import numpy as np
import psutil
from hypothesis import given
from hypothesis import strategies as st

from distill.formats.cache import Cache
from distill.formats.samples import ROW, Role, with_features
from distill.formats.samples import states_of as kept_states
from distill.formats.states import StateFile
from distill.util.files import checksum
from tests import tiny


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


def test_reading_all_of_many_shards_leaves_no_file_open(tmp_path):
    cache = Cache(tmp_path, "")
    for sample in tiny.samples(40):
        cache.append([sample])
    before = psutil.Process().num_fds()
    samples = list(Cache(tmp_path, "").samples())
    assert psutil.Process().num_fds() == before
    assert np.array_equal(np.concatenate(samples), np.concatenate(tiny.samples(40)))


def test_only_a_shard_that_has_changed_is_read_to_be_checked(tmp_path, monkeypatch):
    cache, checked = Cache(tmp_path, ""), []
    for sample in tiny.samples(4):
        cache.append([sample])
    monkeypatch.setattr(
        "distill.formats.cache.checksum", lambda path: checked.append(path.stem) or checksum(path)
    )
    os.utime(tmp_path / "00001.npy", (1, 1))  # as when it is copied
    assert [Cache(tmp_path, "").roll_back() for _ in range(2)] == [None, None]
    assert checked == ["00001"]
    (path := tmp_path / "00002.npy").write_bytes(path.read_bytes()[:-1] + b"?")
    cache = Cache(tmp_path, "")
    assert cache.roll_back() == path and len(cache.samples()) == 2


def states_of(sample):
    return (sample["token"][:, None] % np.arange(7, 12)).astype(np.float16)


@given(st.integers(0, 9000), st.lists(st.booleans(), min_size=1, max_size=8), st.data())
def test_states_are_right_whatever_was_kept_or_torn(tmp_path_factory, limit, came_with, data):
    folder, read = tmp_path_factory.mktemp("states"), []
    cache = Cache(folder, "", states := StateFile(folder, "k", 4, limit))
    for sample, has in zip(tiny.samples(len(came_with)), came_with, strict=True):
        cache.append([with_features(sample, states_of(sample) if has else None)])
    if states.path.exists() and (stored := bytearray(states.path.read_bytes())):
        stored[data.draw(st.integers(0, len(stored) - 1))] ^= 1
        states.path.write_bytes(stored[: data.draw(st.integers(0, len(stored)))])
    for _ in range(2):
        read.clear()
        for sample in cache.samples(lambda own: read.append(own) or states_of(own)):
            assert np.array_equal(kept_states(sample), states_of(sample))
    assert len(read) == max(len(came_with) - limit // (8 + 10 * len(sample)), 0)
    assert not states.path.exists() or states.path.stat().st_size <= limit


def test_text_that_is_written_again_does_not_get_the_old_states(tmp_path):
    cache = Cache(tmp_path, "", StateFile(tmp_path, "k", 4, 1 << 20))
    old, new = tiny.samples(2)
    cache.append([with_features(old, states_of(old))])
    (tmp_path / "00000.npy").unlink()
    cache.roll_back()
    cache.append([new])
    assert np.array_equal(kept_states(cache.samples(states_of)[0]), states_of(new))
