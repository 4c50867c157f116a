"""Heads that others made are converted, run in torch and trained further."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import distill
from distill.decode.sampling import Guess, Sampler
from distill.engine.drafting import Speculating
from distill.engine.drafts import load
from distill.formats.gguf_file import GGUFFile
from distill.formats.gguf_writer import LazyTensor, write_gguf
from distill.formats.samples import ROW, Role, with_features
from distill.generate.reading import LlamaCppReader
from distill.llamacpp import Model, open_slot
from distill.llamacpp.contexts.passes import alone
from distill.methods import open_head
from distill.methods.dflash.blocks import Blocks
from distill.methods.tune import TuneKind
from distill.models.weights import open_teacher
from distill.train.batches import Batch
from tests import tiny, upstream

TARGETS = {name: target for name, (_, target) in upstream.DRAFTS.items()}
BLOCKS = [name for name in TARGETS if name.startswith("d")]


class Logits(Sampler):
    def guess(self, logits, tokens=None):
        self.last = logits.copy()
        return Guess({0: 1.0})


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_drafts_folder_converts_as_upstream_does(converted, name, tmp_path):
    target = converted / f"{TARGETS[name]}.gguf"
    distill.export_gguf(converted / name, tmp_path / "ours.gguf", match=target, quant="F32")
    assert_same_format(
        GGUFFile(tmp_path / "ours.gguf"), theirs := GGUFFile(converted / f"{name}.gguf")
    )
    ours = GGUFFile(tmp_path / "ours.gguf").tensors
    assert all(tensor.equals(theirs.tensors[key]) for key, tensor in ours.items())


def assert_same_format(ours, theirs):
    for key, field in theirs.metadata.items():
        if key.startswith((f"{theirs.architecture}.", "tokenizer.ggml.mask")):
            assert ours.get(key) == pytest.approx(field.value), key
    assert {name: t.dims for name, t in ours.tensors.items()} == {
        name: t.dims for name, t in theirs.tensors.items()
    }


def in_both(converted, name, monkeypatch):
    """Gives a GGUF's learner and drafter, the target's slot, and a sample with its states."""
    monkeypatch.setattr("distill.train.learner.compute_dtype", lambda device: torch.float32)
    target, file = converted / f"{TARGETS[name]}.gguf", converted / f"{name}.gguf"
    kind, head = open_head(file, target)
    learner = kind.learner_of(head, torch.device("cpu"), open_teacher(target))
    sample = np.zeros(40, ROW)
    sample["token"], sample["role"] = tiny.TOKENS[:40], Role.ANSWER
    reader = LlamaCppReader(Model(target), 1, TuneKind(kind, target).captured(head.shape))
    slot = open_slot(Model(target), 64, 1)
    (drafter,) = Speculating.of(load(file, 0), [slot], 1).models
    return learner, drafter, slot, with_features(sample, reader.states(sample))


@pytest.mark.parametrize("name", ["specforge", "speculators"])
def test_an_eagle3_head_unrolls_as_in_llama_cpp(converted, name, monkeypatch):
    learner, drafter, slot, sample = in_both(converted, name, monkeypatch)
    tokens, sampler = sample["token"].tolist(), Logits(0, 0)
    slot.feed(tokens[:30])
    for step, (hidden, rows, _) in enumerate(learner.guesses(Batch([sample]), None)):
        alone(drafter.guess(tokens[: 31 + step], sampler))
        own = learner._head @ hidden[rows.tolist().index(30 + step)].detach()
        assert tiny.error(sampler.last[learner.weights.draft_ids()], own.numpy()) < 0.02
    assert step == 2


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_gives_llama_cpps_logits(converted, name, monkeypatch):
    learner, drafter, slot, sample = in_both(converted, name, monkeypatch)
    unread, sampler, tokens = int(not learner.shape.from_anchor), Logits(0, 0), sample["token"]
    blocks = Blocks(Batch([sample]), np.array([9, 30, 31]), np.array([2, 4, 3]) + unread, unread)
    with torch.no_grad():
        expected = (learner._mixed(learner._final_states(blocks)) @ learner._head.T)[2:6].numpy()
    slot.feed(tokens[:30].tolist())
    drafter.draft_at_most(4)
    for place, wanted in enumerate(expected):
        alone(drafter.guess(tokens[: 31 + place].tolist(), sampler))
        if name == "dflash2":  # llama.cpp gives only the best tokens, for its selector.
            assert {*drafter._block.logits[place, :4]} == {*np.argsort(-wanted)[:4]}
        else:
            assert tiny.error(sampler.last[learner.weights.draft_ids()], wanted) < 0.02


def steady(source, path):
    """With quiet blocks, each token follows from the one before. Any head can learn that."""
    file = GGUFFile(source)
    tensors = tiny.lazy_tensors(file.tensors)
    for name, tensor in file.tensors.items():
        if name.endswith(("attn_output.weight", "ffn_down.weight", "ssm_out.weight")):
            tensors[name] = LazyTensor(tensor.dims, tensor.type, (tensor.floats() / 500).copy)
        if name == "output_norm.weight":  # It is then sure of that token.
            tensors[name] = LazyTensor(tensor.dims, tensor.type, (tensor.floats() * 8).copy)
    write_gguf(path, file.architecture, file.metadata, tensors)
    return path


@pytest.mark.parametrize(
    "start", ["specforge", "speculators.gguf", "dflash.gguf", "dflash2", "dspark-trimmed"]
)
def test_tuning_gains_and_keeps_the_format(converted, start, tmp_path):
    name = start.removesuffix(".gguf")
    target = steady(converted / f"{TARGETS[name]}.gguf", tmp_path / "target.gguf")
    train = {"learning_rate": 0.02, "batch_tokens": 200, "passes": 5}
    options = {"tokens": "3k", "train": train, "until": "export", "quant": "F32"}
    run = distill.run(
        target, student=converted / start, out=(tmp_path := tmp_path / "run"), **options
    )["run"]
    trained, untouched = run["stages"]["export"]["tried"]
    assert run["method"] == "tune" and untouched["start"]
    assert run["stages"]["train"]["agreement"] > 0.9
    # DFlash 2's selector has the last word in llama.cpp, and this one is random and stays so.
    assert trained["agreement"] > max(untouched["agreement"], 0.5 if name == "dflash2" else 0.9)
    ours, theirs = GGUFFile(tmp_path / "draft.gguf"), GGUFFile(converted / f"{name}.gguf")
    assert_same_format(ours, theirs)
    frozen = [key for key in theirs.tensors if "conv" in key or "selector" in key]
    assert all(ours.tensors[key].equals(theirs.tensors[key]) for key in frozen)
    if start == name:
        came, made = converted / name, tmp_path / "student"
        configs = [json.loads((own / "config.json").read_text()) for own in (came, made)]
        assert all(configs[1][key] == value for key, value in configs[0].items() if key != "dtype")
        tensors = [load_file(own / "model.safetensors") for own in (came, made)]
        assert tensors[0].keys() == tensors[1].keys()
    distill.export_gguf(tmp_path / "student", tmp_path / "again.gguf", match=target, quant="F32")
    assert_same_format(GGUFFile(tmp_path / "again.gguf"), theirs)


def test_a_trimmed_vocabulary_is_chosen_anew(converted, gguf_of, tmp_path):
    """The head scores none of this target's tokens. Its rows are a linear map of the target's."""
    target = converted / "qwen3.gguf"
    folder = shutil.copytree(converted / "specforge", tmp_path / "head")
    ids = torch.arange(0, 200)
    mapping = torch.randn(128, 128, generator=torch.Generator().manual_seed(0))
    rows = torch.from_numpy(open_teacher(target).table("head.weight")) @ mapping
    changed = {"lm_head.weight": rows[ids], "d2t": 0 * ids}
    save_file(load_file(folder / "model.safetensors") | changed, folder / "model.safetensors")
    tiny.edit(folder / "config.json", draft_vocab_size=200)
    distill.run(target, student=folder, tokens="2k", out=tmp_path / "run", until="prune")
    head = open_head(tmp_path / "run/untrained", target)[1]
    scored = head.draft_ids()
    assert len(scored) == 200 and {*upstream.LIVE} <= {*scored}
    assert tiny.error(head.read("head.weight"), rows[scored].numpy()) < 0.1


def test_what_cannot_be_tuned_says_why(converted, gguf_of, tmp_path):
    target = converted / "qwen3.gguf"
    scaled = tiny.with_keys(
        converted / "dflash.gguf", tmp_path / "scaled.gguf", {"dflash.attention.rope_pattern": 2}
    )
    sinks = shutil.copytree(converted / "dflash", tmp_path / "sinks")
    extra = {"layers.0.self_attn.sinks": torch.ones(4)}
    save_file(load_file(sinks / "model.safetensors") | extra, sinks / "model.safetensors")
    for message, (teacher, student, options) in {
        "multi-token head, which we can't train": (target, "apart/mtp-qwen35.gguf", {}),
        "rope_pattern. It can still be a --draft": (target, scaled, {}),
        r"sinks, which we can't read.*convert_hf_to_gguf.py": (target, sinks, {}),
        "has 4 of width 64": (gguf_of(hidden_size=64), "specforge", {}),
        "--method medusa can't take": (target, "specforge", {"method": "medusa"}),
        "Drop --size": (target, "specforge", {"size": "10%"}),
    }.items():
        with pytest.raises(distill.DistillError, match=message):
            distill.plan_run(teacher, student=converted / student, **options)


def test_a_fine_tune_gets_its_bases_heads_from_the_hub(converted, hub_with, monkeypatch, tmp_path):
    """It has lost its multi-token head. A stranger's head for a larger size is not fetched."""
    keys = {"general.base_model.0.repo_url": "https://huggingface.co/maker/Big-8B-Base"}
    (tmp_path / "own").mkdir()
    target = tiny.with_keys(converted / "apart/qwen35.gguf", tmp_path / "own/secret.gguf", keys)
    distill.export_gguf(converted / "qwen35.gguf", tmp_path / "mtp-Big-8B.gguf", head_only=True)
    sidecar, theirs = (
        GGUFFile(tmp_path / "mtp-Big-8B.gguf"),
        GGUFFile(converted / "apart/mtp-qwen35.gguf"),
    )
    assert sidecar.tensors.keys() == theirs.tensors.keys()
    repos = {
        "other/Big-8B0-EAGLE3": ["config.json", "model.safetensors"],
        "other/Big-8B-EAGLE3": ["config.json", "model.safetensors"],
        "other/Big-8B-GGUF": ["Big-8B-Q8_0.gguf", "mtp-Big-8B.gguf"],
        "maker/Big-8B-Base": [],
    }
    searched = []

    def listed(repo, **_):
        files = [SimpleNamespace(rfilename=name) for name in repos[repo]]
        return SimpleNamespace(id=repo, sha=tmp_path.name, siblings=files)

    hub_with(
        [], lambda repo, name, _: (tmp_path if "GGUF" in repo else converted / "speculators") / name
    )
    monkeypatch.setattr("huggingface_hub.model_info", listed)
    monkeypatch.setattr(
        "huggingface_hub.list_models",
        lambda search, **_: searched.append(search) or map(listed, repos),
    )
    plan = distill.plan_run(target, tokens="2k")
    assert plan["auditioned"] == ["other/Big-8B-EAGLE3", "other/Big-8B-GGUF/mtp-Big-8B.gguf"]
    assert {row["source"] for row in plan["candidates"] if row["method"] == "tune"} == {
        "other/Big-8B-EAGLE3"
    }
    assert all(search.startswith("Big-8B ") for search in searched)
    assert distill.Llama(target, draft_model="mtp").draft_model == plan["auditioned"][1]
