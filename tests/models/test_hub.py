"""Names on the hub, against a mock of it."""

import shutil

import huggingface_hub
import pytest

import distill
from distill.models import hub
from distill.models.repository import repository
from tests import tiny


@pytest.fixture
def snapshots(monkeypatch, tmp_path):
    """Downloads from a folder into the library's layout."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))

    def from_folder(folder=None):
        def download(repo, name, commit):
            path = tmp_path / f"models--{repo.replace('/', '--')}/snapshots" / commit / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes((folder / name).read_bytes() if folder else b"")
            return path

        return download

    return from_folder


def test_only_a_models_own_files_are_fetched(hub_with, tmp_path):
    own = ["config.json", "tokenizer.json", "additional_chat_templates/tool_use.jinja"]
    others = ["trainer_state.json", "onnx/config.json", "a.bin", "m-Q8_0.gguf"]
    fetched = hub_with([*own, *others, "model.safetensors"])
    assert hub.fetch("owner/name", weights=False) == tmp_path and fetched == own
    hub.fetch("owner/name")
    assert fetched == [*own, "model.safetensors"]


def test_sidecars_and_twins_are_passed_over(hub_with, capsys):
    sidecars = [f"{kind}-m-Q8_0.gguf" for kind in ("mtp", "eagle3", "dflash", "dspark", "mmproj")]
    models = ["m-Q8_0.gguf", "m-UD-Q8_0.gguf", "m-Q4_0-imatrix.gguf"]
    hub_with([*sidecars, "mtp-m-F16.gguf", "imatrix.gguf", "config.json", *models])
    assert hub.fetch("owner/name:Q8_0").name == models[0]
    assert hub.fetch("owner/name:Q4_0").name == models[2]
    assert "--draft owner/name/eagle3-m-Q8_0.gguf" in capsys.readouterr().err
    for name in ("owner/name:F16", "owner/name"):
        with pytest.raises(distill.DistillError, match=f"these GGUFs: {models[0]}, {models[1]}"):
            hub.fetch(name)


def test_a_revision_is_pinned_and_found_again_offline(hub_with, snapshots, monkeypatch):
    hub_with(["m-Q4_K_M.gguf", "m-Q8_0.gguf"], snapshots())
    names = ["owner/name:Q4_K_M", "owner/name@v1:Q4_K_M", "owner/name/m-Q4_K_M.gguf@v1"]
    paths = list(map(hub.fetch, names))
    assert [path.parent.name.partition("-")[0] for path in paths] == ["main", "v1", "v1"]

    def unreachable(*_, **__):
        raise RuntimeError("the proxy timed out")

    monkeypatch.setattr(huggingface_hub, "model_info", unreachable)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    repository.cache_clear()
    assert list(map(hub.fetch, names)) == paths
    for name in ("owner/name:Q8_0", "owner/other"):
        with pytest.raises(distill.DistillError, match="the proxy timed out"):
            hub.fetch(name)


def test_a_head_of_its_own_is_found_once_the_weights_come(hub_with, snapshots, folder_of, tmp_path):
    folder = shutil.copytree(folder_of("qwen2"), tmp_path / "model")
    tiny.edit(folder / "config.json", tie_word_embeddings=True)
    hub_with([file.name for file in folder.iterdir()], snapshots(folder))
    options = {"size": "50%", "tokens": "1k", "until": "prune"}
    distill.run("owner/name", out=tmp_path / "run", **options)
    distill.prune_model("owner/name@v2", out=tmp_path / "cut", layers=3, tokens="1k")
    for made in ("run/untrained", "cut"):
        assert '"tie_word_embeddings": false' in (tmp_path / made / "config.json").read_text()
