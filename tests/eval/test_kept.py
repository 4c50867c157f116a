"""What is kept in the cache is made again when anything that it came from changes."""

import shutil

import pytest

from distill.decode import self_draft
from distill.eval import audition, choosing
from distill.eval.audition import Audition
from distill.llamacpp import Model, place
from distill.llamacpp.bindings import native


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


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_a_library_is_built_again_for_other_headers(tmp_path, monkeypatch):
    (package := tmp_path / "llama_cpp").mkdir()
    (package / "lib").symlink_to(native._PACKAGE / "lib")
    (tmp_path / "include").mkdir()
    (source := tmp_path / "a.c").write_text('#include "ggml.h"\nint number(void) { return N; }')
    monkeypatch.setattr(native, "_PACKAGE", package)
    for number in (1, 2):
        (tmp_path / "include/ggml.h").write_text(f"#define N {number}")
        assert native.build([source]).number() == number
