"""`distill prune` from a GGUF to a GGUF. llama.cpp's converter makes most of the teachers."""

import json
import subprocess
import sys
from functools import partial

import gguf
import numpy as np
import pytest
import torch
import transformers

import distill
from distill.formats.gguf_writer import write_gguf
from distill.llamacpp import Model
from distill.llamacpp.layers.bypass import Bypass
from distill.llamacpp.layers.cutting import lazy_tensors, write_without
from distill.llamacpp.layers.proof import fault_of
from distill.llamacpp.layers.skipping import without_layers
from distill.pruning.choosing.gguf_judge import GGUFJudge
from distill.pruning.texts import own_passages
from tests import tiny

prune = partial(distill.prune_model, repair=False, compare=False)


def logits_without(folder, dropped):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for layer in dropped:
        model.base_model.layers[layer].register_forward_hook(lambda _, inputs, output: inputs[0])
    with torch.no_grad():
        return model(torch.tensor([tiny.TOKENS]), use_cache=False).logits[0].numpy()


@pytest.mark.parametrize(
    ("name", "dropped"),
    [
        ("qwen3", [0, 3]),
        ("qwen35", [1]),
        ("lfm2", [1]),
        ("granitehybrid", [2]),
        ("mamba", [1, 2]),
        ("gemma4", [0]),
        ("granite-moe", [3]),
    ],
)
def test_the_layers_that_stay_run_as_in_transformers(converted, tmp_path, name, dropped):
    prune(converted / f"{name}.gguf", out := tmp_path / "cut.gguf", drop=dropped)
    whole, cut = (
        tiny.error(tiny.llamacpp_logits(path), logits_without(converted / name, gone))
        for path, gone in ((converted / f"{name}.gguf", []), (out, dropped))
    )
    assert cut < whole + 0.01 < 0.1
    assert {*tmp_path.iterdir()} == {out, tmp_path / "cut.report"}


def test_a_pattern_that_llamacpp_assumes_is_restated(tmp_path):
    kinds = ["sliding_attention"] * 5 + ["full_attention", "sliding_attention"]
    folder = tiny.make(tmp_path / "whole", "gemma3", num_hidden_layers=7, layer_types=kinds)
    distill.export_gguf(folder, listed := tmp_path / "listed.gguf", quant="F32")
    file = Model(listed).file
    keys = {key: value for key, value in file.metadata.items() if "window_pattern" not in key}
    write_gguf(whole := tmp_path / "whole.gguf", "gemma3", keys, lazy_tensors(file.tensors))
    prune(whole, out := tmp_path / "cut.gguf", drop="1-2")
    assert tiny.error(tiny.llamacpp_logits(out), logits_without(folder, [1, 2])) < 0.01
    self_draft = without_layers(Model(whole).file, [1, 2], 0, tmp_path / "self.gguf")
    assert self_draft.windowed == {0, 1, 2, 4}


def test_a_cut_needs_no_torch_and_changes_only_the_matrix_before_its_gap(gguf_of, tmp_path):
    teacher = gguf_of("smollm3", quant="Q4_0", num_hidden_layers=8)
    script = "import sys; sys.modules['torch'] = None; from distill.cli import main; main()"
    words = "prune", "--teacher", teacher, "--layers", "4", "--out", tmp_path / "cut.gguf", "--json"
    words += "--tokens", "3k"
    done = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, check=True)
    report = json.loads(done.stdout)
    kept = [layer for layer in range(8) if layer not in report["dropped"]]
    assert [layer % 4 for layer in kept] == [0, 1, 2, 3]
    before, after = (
        {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
        for path in (teacher, report["out"])
    )
    changed = []
    for name, data in after.items():
        parts = name.split(".")
        if parts[0] == "blk":
            parts[1] = str(kept[int(parts[1])])
        if not np.array_equal(data, before[old := ".".join(parts)]):
            changed.append(old)
    assert changed == [f"blk.{report['dropped'][0] - 1}.ffn_down.weight"]
    assert report["scores"]["repaired"]["kl"] < report["scores"]["plain"]["kl"]
    assert report["comparison"]["cut"]["texts"]["all"]["tokens"] >= 8000
    assert report["scores"]["teacher"]["agreement"] == 1 > report["scores"]["plain"]["agreement"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layers": 6}, "Give --layers 4"),
        ({"drop": "1,2"}, "in another way. Drop 4 adjacent"),
        ({"ffn": 64}, "rules out --ffn"),
        ({"experts": 2}, "it has none"),
        ({"size": "1GiB"}, "not below"),
        ({"size": "1KiB"}, "Give a larger --size"),
    ],
)
def test_a_cut_that_would_run_wrongly_is_refused(gguf_of, tmp_path, options, cause):
    teacher = gguf_of("smollm3", quant="Q4_0", num_hidden_layers=8)
    with pytest.raises(distill.DistillError, match=cause):
        prune(teacher, tmp_path / "cut.gguf", **options)
    assert not [*tmp_path.iterdir()]


def test_the_proof_tells_one_cut_from_another(gguf_of, tmp_path):
    write_without(Model(gguf_of()).file, (), {1}, cut := tmp_path / "cut.gguf")
    assert "another way" in fault_of(gguf_of(), {2}, cut)


@pytest.mark.parametrize("kind", ["granite", "granite-moe", "gemma3", "gpt2"])
def test_a_repair_that_was_tried_in_the_graph_is_that_in_the_file(gguf_of, tmp_path, kind):
    teacher = gguf_of(kind, quant="Q8_0")
    report = prune(teacher, out := tmp_path / "cut.gguf", drop="2", repair=True, tokens="4k")
    judge = GGUFJudge(model := Model(teacher), 1, tmp_path)
    written = judge.score_of(Bypass(Model(out), 1).logits, own_passages(model).reporting).kl
    scores = report["scores"]
    assert written == pytest.approx(scores["repaired"]["kl"], rel=0.05)
    assert written < scores["plain"]["kl"]
