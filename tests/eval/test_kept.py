"""What is kept in the cache is made again when anything that it came from changes."""

import ctypes
import shutil

import pytest

from distill.decode import self_draft
from distill.eval import audition, choosing
from distill.eval.audition import Audition
from distill.kernel import building
from distill.llamacpp import Model, kernel, place


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTILL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_auto_chooses_again_for_another_head_or_placement(gguf_of, tmp_path, monkeypatch):
    head, heard = tmp_path / "head.gguf", []
    monkeypatch.setattr(choosing, "published_heads", lambda *_: [str(head)])
    monkeypatch.setattr(choosing, "audition", lambda *given: heard.append(given) or Audition({}))

    def auditions(**options):
        choosing.chosen_draft("auto", gguf_of(), gguf_of(), place(threads=1, **options), None)
        return len(heard)

    assert auditions() == 1  # It can't be fetched yet.
    shutil.copy(gguf_of(), head)
    assert auditions() == auditions() == 2
    shutil.copy(gguf_of(seed=1), head)
    assert (auditions(), auditions(cache_type="q8_0")) == (3, 4)


def test_an_auditions_text_follows_how_its_prompts_are_rendered(gguf_of, cache, monkeypatch):
    model = Model(gguf_of())
    first = audition.answers(model, 1, None)[0]["token"].tolist()
    assert audition.answers(model, 1, None)[0]["token"].tolist() == first
    assert len(list(cache.glob("auditions/*"))) == 1
    encode = audition.Template.encode_start
    monkeypatch.setattr(audition.Template, "encode_start", lambda *given: [7, *encode(*given)])
    assert audition.answers(model, 1, None)[0]["token"][:2].tolist() == [7, first[0]]


def test_self_is_searched_again_on_another_machine(gguf_of, monkeypatch):
    searches = []
    monkeypatch.setattr(
        self_draft._Search, "run", lambda *_: searches.append(1) or {"skipped": [1]}
    )
    for name, count in (("one", 1), ("one", 1), ("another", 2)):
        monkeypatch.setattr("distill.llamacpp.devices.placement.describe", lambda name=name: name)
        self_draft.self_draft(Model(gguf_of()), 0, 1)
        assert len(searches) == count


@pytest.mark.skipif(not kernel.suitable(), reason="the kernel is not used here")
def test_machine_code_is_compiled_again_for_another_source(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(building, "_loaded", {})
    for number in (1, 2):
        (tmp_path / "unit.py").write_text(
            f"from numba import int64\ndef number(): return {number}\n"
            "def entries(_): return {number: int64()}"
        )
        building._loaded.clear()
        address = building.entry(kernel.suitable()[0], "unit:", "number")
        assert ctypes.CFUNCTYPE(ctypes.c_int64)(address)() == number
