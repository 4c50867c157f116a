from types import SimpleNamespace

import huggingface_hub
import pytest

from distill.models import hub


def test_only_a_models_own_files_are_fetched_and_no_tree_listing_is_needed(monkeypatch, tmp_path):
    names = ["config.json", "tokenizer.json", "trainer_state.json", "onnx/config.json"]
    listing = [SimpleNamespace(rfilename=name) for name in (*names, "model.safetensors", "a.bin")]
    fetched = []

    def download(repo, name, **options):
        fetched.append(name)
        return tmp_path / name

    monkeypatch.setattr(huggingface_hub, "model_info", lambda _: SimpleNamespace(siblings=listing))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: pytest.fail())
    assert hub.fetch("owner/mirrored", weights=False) == tmp_path and fetched == names[:2]
    hub.fetch("owner/mirrored")
    assert fetched[2:] == [*names[:2], "model.safetensors"]
