"""What is particular to SmolLM3, Granite, Qwen3's experts and Gemma 3."""

import numpy as np
import pytest
import transformers

import distill
from distill.compute.linear import exact_linear
from distill.export.student import write_student
from distill.llamacpp import Model
from distill.models.weights import Weights
from tests import tiny
from tests.runs import keep_last_weights

KINDS = ["smollm3", "granite", "granite-moe", "qwen3-moe", "gemma3"]
YARN = {"rope_type": "yarn", "factor": 8.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 8}


@pytest.mark.parametrize("kind", KINDS)
def test_a_refit_that_removes_nothing_changes_nothing(
    kind, folder_of, gguf_of, tmp_path, monkeypatch
):
    monkeypatch.setattr("distill.pruning.trace.fastest_linear", lambda _: exact_linear)
    teacher = Weights(folder := folder_of(kind))
    for check in ("is_narrower", "is_deep_cut"):  # Such a cut is always refitted.
        monkeypatch.setattr(f"distill.pruning.cut.{check}", lambda *shapes: True)
    made = tiny.cut(teacher, teacher.shape, tmp_path, 32, draft=True)
    out = tmp_path / "student"
    write_student(out, teacher.family, made.shape, made.read, Model(gguf_of(kind)), folder)
    assert tiny.error(tiny.transformers_logits(out), tiny.transformers_logits(folder)) < 0.05


@pytest.mark.parametrize("kind", ["granite-moe", "qwen3-moe", "gemma3"])
def test_training_reaches_every_matrix_of_the_saved_student(kind, folder_of, tmp_path, monkeypatch):
    keep_last_weights(monkeypatch)
    options = {"size": "50%", "tokens": "3k", "until": "train"}
    distill.run(folder_of(kind), out=tmp_path, **options)
    before, after = Weights(tmp_path / "untrained"), Weights(tmp_path / "student")
    matrices = [name for name, dims in after.shape.block_tensors().items() if len(dims) == 2]
    assert not [m for m in matrices if np.array_equal(before.read(f"0.{m}"), after.read(f"0.{m}"))]


def test_only_the_language_model_of_a_gemma_that_sees_is_read(folder_of, tmp_path):
    text = transformers.AutoModelForCausalLM.from_pretrained(folder_of("gemma3"))
    vision = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=text.config, vision_config=vision)
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(folder := tmp_path / "whole")
    distill.export_gguf(tiny.save_tokenizer(folder), tmp_path / "text.gguf", quant="F32")
    expected = tiny.transformers_logits(folder_of("gemma3"))
    assert tiny.error(tiny.llamacpp_logits(tmp_path / "text.gguf"), expected) < 0.01


def test_a_sparse_gemma_config_gets_transformers_defaults(tmp_path):
    sparse = {"hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}
    sparse["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    transformers.Gemma3Config(text_config=dict(sparse)).save_pretrained(tmp_path)
    full = Weights(tmp_path).shape
    tiny.edit(tmp_path / "config.json", text_config=sparse)
    assert Weights(tmp_path).shape == full
    assert [layer for layer in range(34) if full.is_global(layer)] == [5, 11, 17, 23, 29]
    assert (full.rope["factor"], full.local_rope["rope_theta"]) == (8, 1e4)


@pytest.mark.parametrize("pattern", ["GGGG", "LLLL", "GLLG"])
def test_any_pattern_of_gemmas_layers_runs_in_llamacpp(pattern, tmp_path):
    kinds = [{"G": "full_attention", "L": "sliding_attention"}[letter] for letter in pattern]
    tiny.edit(tiny.make(folder := tmp_path / "m", "gemma3") / "config.json", layer_types=kinds)
    distill.export_gguf(folder, gguf := tmp_path / "m.gguf", quant="F32")
    assert tiny.error(tiny.llamacpp_logits(gguf), tiny.transformers_logits(folder)) < 0.01
    assert Weights(gguf).shape.global_pattern == Weights(folder).shape.global_pattern


def test_a_gemma_of_62_layers_keeps_its_own_query_scale(tmp_path):
    """llama.cpp takes any such model for the 27B."""
    layers = {"num_hidden_layers": 62, "layer_types": ["sliding_attention", "full_attention"] * 31}
    folder = tiny.make(tmp_path / "deep", "gemma3", **layers)
    distill.export_gguf(folder, tmp_path / "deep.gguf", quant="F32")
    logits = tiny.llamacpp_logits(tmp_path / "deep.gguf")
    assert tiny.error(logits, tiny.transformers_logits(folder)) < 0.1


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}, "every fourth layer"),
        ("qwen3-moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3-moe", {"mlp_only_layers": [1]}, "in every layer"),
        ("gemma3", {"final_logit_softcapping": 30}, "soft caps.*convert_hf_to_gguf"),
        ("gemma3", {"hidden_activation": "quick_gelu"}, "another activation"),
        ("gemma3", {"layer_types": ["sliding_attention"] * 3}, "lists the kinds of 3"),
        ("gemma3", {"rope_parameters": {"sliding_attention": YARN}}, "local layers"),
        ("gemma3", {"rope_scaling": YARN | {"attention_factor": 2.0}}, "attention factor"),
        ("smollm3", {"no_rope_layers": [1]}, "invalid setting"),
        ("llama", {"rope_scaling": YARN | {"beta_fast": 4}}, "YaRN's beta_fast"),
        ("qwen2", {"rope_parameters": YARN | {"truncate": False}}, "YaRN's truncate"),
        ("qwen2", {"rope_scaling": YARN | {"rope_type": "llama3"}}, "one of: linear, yarn"),
        ("mistral", {"sliding_window": 511}, "max_position_embeddings to 511"),
        ("qwen2", WINDOW | {"layer_types": None, "max_window_layers": 3}, "last 8 tokens"),
        ("qwen3", WINDOW | {"layer_types": ["sliding_attention"] * 4}, "last 8 tokens"),
        ("qwen3-moe", WINDOW, "last 8 tokens"),
        ("gpt2", {"activation_function": "relu"}, "activation, relu"),
        ("falcon-7b", {"activation": "relu"}, "activation, relu"),
    ],
)
def test_a_variant_that_would_run_wrongly_is_refused(kind, change, cause, folder_of, tmp_path):
    (config := tmp_path / "config.json").write_bytes((folder_of(kind) / "config.json").read_bytes())
    tiny.edit(config, **change)
    with pytest.raises(distill.DistillError, match=cause):
        Weights(tmp_path)
