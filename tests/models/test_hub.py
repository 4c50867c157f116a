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
    own = [
        "LICENSE.txt",
        "config.json",
        "tokenizer.json",
        "additional_chat_templates/tool_use.jinja",
    ]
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


def test_a_head_in_a_folder_or_with_a_suffix_is_not_the_model(hub_with):
    hub_with(["MTP/m-Q8_0-MTP.gguf", "m-EAGLE3-Q8_0.gguf", "m-Q8_0.gguf", "m-assistant-Q8_0.gguf"])
    assert hub.fetch("owner/name:Q8_0").name == "m-Q8_0.gguf"
    assert hub.sidecars("owner/name") == ["owner/name/MTP/m-Q8_0-MTP.gguf"]
    hub_with(["m-MTP-Q4_0.gguf", "m-MTP-Q8_0.gguf"])  # These are whole models, with their heads.
    assert hub.fetch("owner/other:Q8_0").name == "m-MTP-Q8_0.gguf"
    assert not hub.sidecars("owner/other")


GEMMA_BLOCKS = {"architectures": ["Gemma4DSparkModel"]}
EAGLE3 = {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1}
EAGLE3 |= {"draft_vocab_size": 96}


@pytest.mark.parametrize(
    ("role", "file", "change", "message"),
    [
        ("target", "config", {"model_type": "qwen3_5"}, "--remote owner/name"),
        (
            "target",
            "config",
            {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}},
            "'gpt_oss', is not supported.*Give a GGUF",
        ),
        ("target", "config", {"quantization_config": {"quant_method": "awq"}}, "by awq"),
        ("target", "tokenizer", {"normalizer": {"type": "NFKC"}}, "normaliser, NFKC"),
        ("draft", "config", {"model_type": "lfm2"}, "--remote owner/name"),
        ("draft", "config", GEMMA_BLOCKS, "owner/name --target-model"),
        ("draft", "config", EAGLE3 | {"fc_norm": True}, "fc_norm"),
    ],
)
def test_no_weights_are_fetched_before_a_refusal(
    hub_with, snapshots, folder_of, gguf_of, tmp_path, role, file, change, message
):
    folder = shutil.copytree(folder_of(), tmp_path / "model")
    tiny.edit(folder / f"{file}.json", **change)
    fetched = hub_with([file.name for file in folder.iterdir()], snapshots(folder))
    models = {"target": gguf_of(), "draft": "lookup"} | {role: "owner/name"}
    match = {"match": gguf_of()} if role == "draft" else {}
    for use in (
        lambda: distill.chat(*models.values(), "Hi"),
        lambda: distill.evaluate(models["target"], [models["draft"]]),
        lambda: distill.export_gguf("owner/name", tmp_path / "m.gguf", **match),
    ):
        with pytest.raises(distill.DistillError, match=message):
            use()
    assert fetched and not [name for name in fetched if name.endswith(".safetensors")]


def test_a_pickled_head_is_refused_with_the_converters_command(
    hub_with, snapshots, folder_of, gguf_of, tmp_path
):
    folder = shutil.copytree(folder_of(), tmp_path / "model")
    tiny.edit(folder / "config.json", **EAGLE3)
    fetched = hub_with(["config.json", "pytorch_model.bin"], snapshots(folder))
    command = "hf download owner/head --local-dir head && .*gguf.py head --target-model-dir"
    with pytest.raises(distill.DistillError, match=f"pickled.*{command}"):
        distill.check_draft(gguf_of(), "owner/head")
    assert fetched == ["config.json"]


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
    distill.prune_model("owner/name@v2", out=tmp_path / "cut", layers=3, tokens="1k", compare=False)
    for made in ("run/untrained", "cut"):
        assert '"tie_word_embeddings": false' in (tmp_path / made / "config.json").read_text()
