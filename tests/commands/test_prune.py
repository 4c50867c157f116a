"""`distill prune` into a folder, held to transformers."""

import gzip
import json
import shutil
from functools import partial
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import distill
from distill.models.weights import Weights
from distill.pipeline import prune_folder
from distill.train.trainer import Trainer
from distill.util.files import read_json
from tests import tiny

prune = partial(distill.prune_model, compare=False)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "corpus.txt").write_text(tiny.TEXT[:9000])
    return path


def tensors_in(folder):
    return {n: t for file in folder.glob("*.safetensors") for n, t in load_file(file).items()}


def test_a_gguf_is_cut_into_a_folder(gguf_of, tmp_path, command):
    out = tmp_path / "student"
    options = "--layers", 2, "--out", out, "--tokens", "1k"
    code, shown, _ = command("prune", "--teacher", gguf_of("qwen3", quant="Q8_0"), *options)
    assert code == 0 and all(word in shown for word in ("importance", "plain cut", "KL", "warning"))
    assert "copies" in shown and shown.endswith(f"distill chat --target {out}\n")
    assert Weights(out).shape.layers == 2 and np.isfinite(tiny.transformers_logits(out)).all()
    assert distill.check_draft(gguf_of("qwen3"), out)["compatible"]
    assert [path.name for path in tmp_path.iterdir()] == ["student"]


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("qwen3", torch.bfloat16), ("gemma3", torch.float16), ("granite-moe", torch.float32)],
)
def test_no_repair_changes_nothing_else(folder_of, corpus, tmp_path, kind, dtype):
    teacher = folder_of(kind, dtype=dtype)
    report = prune(teacher, tmp_path, drop="0,2", repair=False, text=corpus)
    renamed = {
        name.replace("layers.1.", "layers.0.").replace("layers.3.", "layers.1."): tensor
        for name, tensor in tensors_in(teacher).items()
        if "layers.0." not in name and "layers.2." not in name
    }
    torch.testing.assert_close(tensors_in(tmp_path), renamed, rtol=0, atol=0)
    before, after = (transformers.AutoConfig.from_pretrained(f) for f in (teacher, tmp_path))
    assert after.num_hidden_layers == 2 and after.dtype == dtype
    assert getattr(after, "layer_types", []) == getattr(before, "layer_types", [])[1::2]
    assert report["dropped"] == [0, 2] and report == read_json(tmp_path / "prune.json")


@pytest.mark.parametrize("repair", [True, False])
def test_widths_are_as_asked(folder_of, corpus, tmp_path, repair):
    asked = {"width": 64, "heads": 2, "kv_heads": 1, "ffn": 96, "drop": [2]}
    teacher = folder_of("llama-biased", dtype=torch.bfloat16)
    report = prune(teacher, tmp_path, **asked, repair=repair, text=corpus)
    shape = Weights(tmp_path).shape
    assert (shape.hidden, shape.heads, shape.kv_heads, shape.ffn, shape.layers) == (64, 2, 1, 96, 3)
    assert {tensor.dtype for tensor in tensors_in(tmp_path).values()} == {torch.bfloat16}
    assert np.isfinite(tiny.transformers_logits(tmp_path)).all()
    scores = report["scores"]
    assert scores["repaired"]["kl"] < scores["plain"]["kl"] if repair else "repaired" not in scores


def test_a_corpus_reads_the_same_however_it_was_saved(folder_of, corpus, tmp_path):
    text = corpus.read_text()
    (tmp_path / "windows.TXT").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "packed.txt.gz").write_bytes(gzip.compress(text.encode()))
    clean, *others = (
        prune(folder_of(), None, analyse=True, text=path) for path in (corpus, *tmp_path.iterdir())
    )
    assert others == [clean] * 2 and clean != prune(folder_of(), None, analyse=True)


def test_an_analysis_is_the_same_from_a_folder_and_a_gguf(folder_of, gguf_of, tmp_path, command):
    plot = tmp_path / "layers.svg"
    found = []
    for teacher in (folder_of(), gguf_of()):
        words = "--teacher", teacher, "--analyse", "--layers", 2, "--out", plot, "--json"
        found.append(json.loads(command("prune", *words)[1]))
    for key, count in (("layer_kl", 4), ("block_kl", 3)):
        assert len(found[0][key]) == count
        assert found[0][key] == pytest.approx(found[1][key], rel=0.05)
    assert len(ElementTree.parse(plot).findall(".//{*}title")) == 4 + 3
    assert [*tmp_path.iterdir()] == [plot]


@pytest.mark.parametrize("with_corpus", [True, False])
def test_a_budget_distils_and_resumes(folder_of, corpus, tmp_path, monkeypatch, with_corpus):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    teacher = folder_of(dtype=torch.bfloat16)
    options = {"drop": "2", "tokens": "1k", "text": corpus if with_corpus else None}
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(prune_folder._Stages, "distil", interrupt)
        prune(teacher, tmp_path / "cut", budget="1h", **options)
    assert not (tmp_path / "cut").exists()
    assert (tmp_path / ".cut.pruning").stat().st_mode & 0o777 == 0o700
    monkeypatch.setattr(prune_folder, "cut", None)
    monkeypatch.setattr(prune_folder, "_TEXT_SHARE", 1 / 3600)
    train = Trainer.train
    few = prune_folder.Allowance(tokens=12_000)
    monkeypatch.setattr(Trainer, "train", lambda self, _, *rest: train(self, few, *rest))
    report = prune(teacher, tmp_path / "cut", budget="1h", **options)
    teachers, *_, repaired, distilled = (score["kl"] for score in report["scores"].values())
    assert teachers < 1e-4 and distilled < repaired and report["trained_tokens"] >= 12_000
    assert {tensor.dtype for tensor in tensors_in(tmp_path / "cut").values()} == {torch.bfloat16}
    assert [path.name for path in tmp_path.iterdir()] == ["cut"]
    (usual := tmp_path / "usual").touch(0o600 if with_corpus else 0o666)
    assert {file.stat().st_mode for file in (tmp_path / "cut").iterdir()} == {usual.stat().st_mode}


def scaled(folder, copy, part, factor):
    for shard in shutil.copytree(folder, copy).glob("*.safetensors"):
        tensors = {n: t * factor if part in n else t for n, t in load_file(shard).items()}
        save_file(tensors, shard, {"format": "pt"})
    return copy


@pytest.mark.parametrize("part", ["layers.2.", "layers."])
@pytest.mark.parametrize("cut", [("--ffn", 128), ("--layers", 3)])
def test_layers_of_zeros_matter_least(folder_of, corpus, tmp_path, command, part, cut):
    teacher = scaled(folder_of(), tmp_path / "model", part, 0)
    options = "--text", corpus, "--tokens", "1k", "--out", tmp_path / "cut", "--no-compare"
    assert command("prune", "--teacher", teacher, *cut, *options)[0] == 0
    importance = read_json(tmp_path / "cut/prune.json")["layer_importance"]
    assert np.isfinite(importance).all() and importance[2] == min(importance)
    assert np.isfinite(tiny.transformers_logits(tmp_path / "cut")).all()


def test_a_teacher_that_is_not_finite_is_refused(folder_of, corpus, tmp_path):
    folder = scaled(folder_of(), tmp_path / "model", "layers.2.mlp.up", np.nan)
    distill.export_gguf(folder, file := tmp_path / "m.gguf", quant="F32")
    for teacher, cut in ((folder, {"ffn": 128}), (folder, {"layers": 3}), (file, {"layers": 3})):
        with pytest.raises(distill.DistillError, match="not finite"):
            prune(teacher, tmp_path / f"cut{teacher.suffix}", text=corpus, **cut)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layers": 2, "drop": "1"}, "not both"),
        ({"layers": 0}, "from 1 to 3"),
        ({"drop": "4"}, "0 to 3"),
        ({"drop": "1"}, "4 adjacent layers"),
        ({"ffn": 256}, "already has"),
        ({"width": 96, "heads": 4, "kv_heads": 1}, "such heads"),
        ({"layers": 2, "text": "missing.txt"}, "not a file"),
        ({"layers": 2, "text": "short.txt"}, "too short"),
        ({"layers": 2, "text": "rows.jsonl"}, "holds records"),
        ({"layers": 2, "out": "cut.gguf"}, "only a GGUF"),
        ({"layers": 2, "out": None}, "give --out"),
        ({"analyse": True, "out": "theirs.svg"}, "not a plot of ours"),
    ],
)
def test_a_request_that_cannot_work_is_refused(folder_of, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    for name in (names := {"short.txt", "rows.jsonl", "theirs.svg"}):
        (tmp_path / name).write_text("{}")
    with pytest.raises(distill.DistillError, match=cause):
        prune(folder_of("smollm3"), **{"out": "cut"} | options)
    assert {path.name for path in tmp_path.iterdir()} == names
