"""A fingerprint sees every byte, and a file that has not changed is read once."""

import mmap
import os
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pytest

from distill.models.fingerprint import model_fingerprint
from distill.util import files, hashing
from distill.util.files import fingerprint

SIZE = 20 << 20


@pytest.fixture
def large(tmp_path):
    (path := tmp_path / "weights").write_bytes(np.random.default_rng(0).bytes(SIZE))
    return path


@pytest.fixture
def reads(monkeypatch):
    paths = []
    monkeypatch.setattr(files, "hash_file", lambda p: paths.append(p) or hashing.hash_file(p))
    return paths


@pytest.fixture
def settle(monkeypatch):
    """Waits for a tick of the clock, which is short on the disks that tests run on."""
    monkeypatch.setattr(hashing, "_TICK", 30_000_000)
    return lambda: time.sleep(0.04)


def flip(path, at):
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        data[at] ^= 1


def test_any_bit_counts_though_the_size_and_the_time_are_put_back(large, settle, monkeypatch):
    monkeypatch.setattr(hashing, "_PART", part := 3 << 20)
    places = [0, part - 1, part, SIZE - 1, *np.random.default_rng(1).integers(SIZE, size=8)]
    seen = set()
    for at in places:
        flip(large, at)
        os.utime(large, (1, 1))
        settle()
        seen.add(fingerprint([large]))
    assert len(seen) == len(places)


def test_a_file_is_read_once_and_a_copy_is_the_same(large, reads, settle):
    copy = shutil.copy(large, large.with_name("copy"))
    settle()
    assert len({fingerprint([path]) for path in (large, copy, large, copy)}) == 1
    assert reads == [large, copy]


def test_an_edit_within_the_clocks_tick_is_seen(large, monkeypatch):
    status = large.stat()
    frozen = SimpleNamespace(**{n: getattr(status, n) for n in dir(status) if n.startswith("st_")})
    monkeypatch.setattr(files, "stamp_of", lambda _: hashing.stamp_of(frozen))
    before = fingerprint([large])
    flip(large, 5)
    assert fingerprint([large]) != before


def test_a_second_edit_through_an_open_memory_map_is_seen(large, settle):
    with large.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        times = []
        for _ in range(2):
            data[5] ^= 1
            data.flush()
            times.append(large.stat().st_mtime_ns)
            settle()
        if times[0] == times[1]:
            pytest.skip("this file system does not time writes through a map")
        seen = []
        for _ in range(2):
            data[5] ^= 1
            settle()
            seen.append(fingerprint([large]))
    assert seen[0] != seen[1]


@pytest.mark.parametrize("harm", ["", "[]", '{"stamp": null, "xxh3": "0"}', None])
def test_a_damaged_or_unwritable_cache_costs_only_time(large, settle, tmp_path, monkeypatch, harm):
    monkeypatch.setenv("DISTILL_CACHE", str(tmp_path / "cache"))
    settle()
    before = fingerprint([large])
    (kept,) = tmp_path.glob("cache/hashes/*")
    if harm is None:
        monkeypatch.setenv("DISTILL_CACHE", str(large / "cache"))
    else:
        kept.write_text(harm)
    assert fingerprint([large]) == before


def test_a_model_is_all_the_files_that_it_is_read_from_and_their_names(tmp_path):
    index = '{"weight_map": {"w": "parts/one.weights"}}'
    (tmp_path / "model.safetensors.index.json").write_text(index)
    read = (
        *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
        *("added_tokens.json", "special_tokens_map.json", "vocab.json", "merges.txt"),
        *("chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"),
        *("model.safetensors", "parts/one.weights", "model.safetensors.index.json"),
        *("adapter_config.json", "adapter_model.safetensors", "tokenizer.model"),
    )
    seen = [model_fingerprint(tmp_path)]
    for name in read:
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        for text in ("{}", "{ }"):
            path.write_text(text)
            seen.append(model_fingerprint(tmp_path))
    templates = tmp_path / "additional_chat_templates"
    (templates / "tool_use.jinja").rename(templates / "rag.jinja")
    seen.append(model_fingerprint(tmp_path))
    assert len(set(seen)) == len(seen)
    (tmp_path / "notes.txt").write_text("mine")
    assert model_fingerprint(tmp_path) == seen[-1]
