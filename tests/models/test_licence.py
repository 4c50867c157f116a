"""Whatever is made from a model keeps its licence."""

import shutil

import gguf
import pytest
from huggingface_hub import ModelCard

import distill
from distill.formats.gguf_file import GGUFFile
from distill.formats.gguf_writer import write_gguf
from distill.models.licence import Licence, read_licence
from distill.pipeline import export
from tests import odd
from tests.tiny import tuned

STATED = {"license": "other", "license_name": "own-terms", "license_link": "https://x.org/a,b"}
CARD = """---
tags: [never closed
license: other
license_name: "own-terms"
license_link: >-
  https://x.org/a,b
---
license: none of the header
"""
FILES = {"LICENSE.txt": b"Terms \xa9 2026\r\n", "NOTICE": b"Built with care."}


@pytest.fixture(scope="module")
def model(folder_of, tmp_path_factory):
    folder = shutil.copytree(folder_of(), tmp_path_factory.mktemp("licensed") / "model")
    for name, text in (FILES | {"README.md": CARD.encode()}).items():
        (folder / name).write_bytes(text)
    return folder


def stated_in(path):
    fields = gguf.GGUFReader(path).fields
    keys = {name: fields.get(f"general.{name.replace('_', '.')}") for name in STATED}
    return {name: field.contents() for name, field in keys.items() if field}


def assert_kept(made):
    if made.is_dir():
        header = ModelCard.load(made / "README.md").data.to_dict()
        assert header == STATED | {"tags": ["pruned"]}
        assert {name: (made / name).read_bytes() for name in FILES} == FILES
    else:
        assert stated_in(made) == STATED and read_licence(made).files == FILES


def test_every_route_in_turn(model, gguf_of, tmp_path):
    other = odd.rewritten(
        gguf_of(foreign=True), tmp_path / "t.gguf", keys={"general.license": "mit"}
    )
    cut = {"compare": False, "drop": "1", "repair": False}
    steps = [
        (distill.prune_model, "a", cut),
        (distill.export_gguf, "b.gguf", {"quant": "F16"}),
        (distill.prune_model, "c.gguf", cut),
        (distill.export_gguf, "d.gguf", {"quant": "Q4_0"}),
        (distill.prune_model, "e", cut),
        (distill.export_gguf, "f.gguf", {"match": other}),
    ]
    for make, name, options in steps:
        make(model, model := tmp_path / name, **options)
        assert_kept(model)


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_runs_draft_has_its_teachers_too_once_it_is_trained(
    model, folder_of, tmp_path, monkeypatch, is_trained
):
    choice = 0 if is_trained else -1  # The start is the last option.
    monkeypatch.setattr(export, "remembered", lambda _, keys, __: choice % len(keys))
    student = shutil.copytree(folder_of(num_hidden_layers=1), tmp_path / "small")
    (student / "README.md").write_text("---\nlicense: mit\n---\n")
    options = {"tokens": "1k", "quant": "Q8_0", "until": "export", "out": tmp_path / "run"}
    distill.run(model, student=student, **options)
    stated = STATED | {"license": "mit,other"} if is_trained else {"license": "mit"}
    assert stated_in(draft := tmp_path / "run/draft.gguf") == stated
    assert read_licence(draft).files == (FILES if is_trained else {})


def test_an_adapter_adds_its_own_to_its_bases(model, tmp_path):
    adapter = tuned(model, tmp_path / "adapter")
    (adapter / "README.md").write_text("---\nlicense:\n- mit\n---\n")
    (adapter / "NOTICE").write_text("Tuned.")
    distill.export_gguf(adapter, path := tmp_path / "m.gguf")
    assert stated_in(path) == STATED | {"license": "other,mit"}
    assert read_licence(path).files == FILES | {"NOTICE.2": b"Tuned."}


def test_a_gguf_can_name_only_licence_files(tmp_path):
    files = dict.fromkeys(["../LICENSE", "LICENSE/../x", "config.json", "NOTICE"], b"text")
    write_gguf(path := tmp_path / "m.gguf", "llama", Licence({}, files).metadata(), {})
    assert len(GGUFFile(path).get("draftsmith.license.file_names")) == 4
    assert list(read_licence(path).files) == ["NOTICE"]
