"""A folder that was fine-tuned and saved again runs as it does in transformers."""

import ctypes
import json
import shutil

import gguf
import llama_cpp
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import distill
from distill.compute.attention import frequencies
from distill.export.tokenizer import tokenizer_of, vocabulary_keys
from distill.formats.gguf_file import GGUFFile, NewerType
from distill.llamacpp import Model
from distill.models.weights import Weights, open_teacher
from distill.pruning.students import Shortened
from distill.pruning.writing import write_cut
from distill.templates.template import Template
from tests import odd, tiny

HELLO = [{"role": "user", "content": "Hello"}]
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}


@pytest.fixture
def folder(folder_of, tmp_path):
    return shutil.copytree(folder_of(), tmp_path / "model")


def assert_runs_as_in_transformers(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = model(torch.tensor([tiny.TOKENS])).logits[0].detach().numpy()
    distill.export_gguf(folder, path := folder.with_suffix(".gguf"), quant="F32")
    assert tiny.error(tiny.llamacpp_logits(path), expected) < 0.01
    return path


@pytest.mark.parametrize("head", ["trained", "one row trained", "a copy", "alone"])
def test_a_head_beside_a_tied_flag_and_a_stale_index(folder, head):
    tensors = {k: v for f in folder.glob("model-*") for k, v in load_file(f).items()}
    tensors["model.norm.weight"] *= -1  # Only the newer save has this.
    table = tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    table[{"trained": 0, "one row trained": -1}.get(head, tiny.VOCAB) :] *= -3
    if head == "alone":
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert_runs_as_in_transformers(folder)
    assert Weights(folder).shape.tied == ("trained" not in head)


@pytest.mark.parametrize(
    "keys",
    [
        {"attn_factor": 0.878, "finetuned": True},
        {"attention_factor": 0.8, "beta_fast": 32, "beta_slow": 1},
        {"mscale": 0.7, "mscale_all_dim": 2.0},
    ],
    ids="-".join,
)
def test_common_yarn_keys(folder, keys):
    tiny.edit(folder / "config.json", rope_parameters=YARN | {"rope_theta": 5000.0} | keys)
    path = assert_runs_as_in_transformers(folder)
    assert Weights(path).shape.rope == pytest.approx(Weights(folder).shape.rope)


@pytest.mark.parametrize("kind", ["llama", "qwen3", "smollm3", "gemma3", "falcon-7b"])
@pytest.mark.parametrize(
    "scaling",
    [
        YARN,
        {"type": "linear", "factor": 4.0, "rope_theta": 300.0},
        {"rope_type": "yarn", "factor": None, "original_max_position_embeddings": 64},
        {"rope_type": "yarn", "factor": 4.0},
    ],
    ids=["yarn", "linear", "no factor", "no length"],
)
def test_rope_scaling_beside_rope_parameters(folder_of, tmp_path, kind, scaling):
    folder = shutil.copytree(folder_of(kind), tmp_path / "model")
    tiny.edit(folder / "config.json", rope_scaling=scaling)
    assert_runs_as_in_transformers(folder)
    if kind != "gemma3":
        rotary = transformers.AutoModel.from_pretrained(folder).rotary_emb
        turns, gain = frequencies(Weights(folder).shape)
        assert torch.allclose(turns, rotary.inv_freq)
        assert gain == pytest.approx(rotary.attention_scaling)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mistral", {"sliding_window": 512}),
        ("mistral", {"sliding_window": 48, "max_position_embeddings": 48}),
        ("qwen2", {"sliding_window": 8}),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": True, "layer_types": None}),
    ],
)
def test_a_window_that_changes_nothing_is_taken(folder_of, tmp_path, kind, settings):
    folder = shutil.copytree(folder_of(kind), tmp_path / "model")
    tiny.edit(folder / "config.json", **settings)
    assert_runs_as_in_transformers(folder)


@pytest.mark.parametrize("kind", ["qwen3-moe", "granite-moe"])
def test_experts_that_are_packed_as_in_memory(folder_of, tmp_path, kind):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder_of(kind))
    model.save_pretrained(folder := tmp_path / "model", save_original_format=False)
    assert any("gate_up_proj" in name for name in load_file(folder / "model.safetensors"))
    assert_runs_as_in_transformers(tiny.save_tokenizer(folder))
    teacher = Weights(folder)
    write_cut(cut := tmp_path / "cut", teacher, Shortened(teacher), tokenizer_of(folder))
    assert tiny.error(tiny.transformers_logits(cut), tiny.transformers_logits(folder)) < 1e-4


def test_padding_and_truncation_change_no_key(folder):
    clean = vocabulary_keys(folder)
    words = Tokenizer.from_file(str(folder / "tokenizer.json"))
    words.enable_truncation(4)
    words.enable_padding(direction="left", pad_token="<|endoftext|>", length=64)
    words.save(str(folder / "tokenizer.json"))
    assert vocabulary_keys(folder) == clean


def test_templates_are_chosen_and_rendered_as_in_transformers(folder):
    tiny.edit(folder / "tokenizer_config.json", chat_template="old")
    (folder / "chat_template.jinja").write_text(
        "{{ tools is none }} {{ {'é': 1} | tojson(false, 1) }}"
    )
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools | tojson }}")
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    for given in ({}, {"tools": [{"name": "tide"}]}):
        expected = theirs.apply_chat_template(HELLO, tokenize=False, **given)
        assert Template(tokenizer_of(folder)).render(HELLO, **given) == expected != "old"


def test_the_date_is_fixed_and_thinking_is_an_option(gguf_of):
    source = "{{ strftime_now('%F') }} {{ enable_thinking }} {{ ('[7]' | from_json)[0] }}"
    model = Model(gguf_of(template=source))
    assert Template(model).render(HELLO) == "2026-01-01  7"
    assert Template(model, thinking=False).render(HELLO) == "2026-01-01 False 7"


def test_every_listed_end_token_ends_an_answer(folder, gguf_of):
    plain = distill.Llama(gguf_of(), verbose=False)
    tokens = plain.generate(tiny.TOKENS, temp=0)
    written = [next(tokens) for _ in range(8)]
    end = next(token for token in written if token != written[0])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 3, end]}))
    distill.export_gguf(folder, path := folder.with_suffix(".gguf"), quant="F32")
    for kind in (distill.Llama, llama_cpp.Llama):
        reply = kind(str(path), verbose=False)(tiny.TOKENS, temperature=0)
        assert reply["usage"]["completion_tokens"] == written.index(end)
    tiny.edit(folder / "generation_config.json", eos_token_id=[2, 7, 8, 9])
    assert tokenizer_of(folder).end_tokens >= {2, 7, 8, 9}


def test_we_know_the_size_of_every_type_that_ggml_does():
    ggml = ctypes.CDLL(llama_cpp.llama_cpp._lib._name)
    for kind in (*gguf.GGMLQuantizationType, *NewerType):
        if kind.name != "Q8_1":  # It is never stored.
            sizes = ggml.ggml_blck_size(kind.value), ggml.ggml_type_size(kind.value)
            assert gguf.GGML_QUANT_SIZES[kind] == sizes, kind


def test_a_type_that_the_gguf_package_lacks(gguf_of, tmp_path, few_prompts):
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q2_0
    path = tmp_path / "m.gguf"
    assert not llama_cpp.llama_model_quantize(bytes(gguf_of()), bytes(path), ctypes.byref(params))
    assert "Q2_0" in {tensor.type.name for tensor in GGUFFile(path).tensors.values()}
    assert distill.Llama(path, verbose=False)("Hello", max_tokens=2)["usage"]["completion_tokens"]
    assert distill.evaluate(path, ["lookup", "self"], prompts=few_prompts, max_tokens=8)["drafts"]
    assert "--student" in open_teacher(path).opaque


def test_rows_that_a_template_refuses_are_counted(gguf_of, tmp_path, capsys):
    strict = "{% if messages | length > 1 %}{{ raise_exception('One turn') }}{% endif %}"
    target = odd.rewritten(
        gguf_of(), tmp_path / "m.gguf", keys={"tokenizer.chat_template": strict + tiny.CHATML}
    )
    rows = [{"prompt": "One"}, {"messages": HELLO * 2}, {"prompt": "Two"}]
    (path := tmp_path / "rows.json").write_text(json.dumps(rows))
    assert distill.evaluate(target, ["lookup"], prompts=path, max_tokens=4)["prompts"] == 2
    options = {"size": "50%", "tokens": "1k", "until": "generate", "out": tmp_path / "run"}
    distill.run(target, data=[path], **options)
    assert capsys.readouterr().err.count("Skipped 1 prompts that the chat template refuses") == 2
    path.write_text(json.dumps(rows[1:2]))
    with pytest.raises(distill.DistillError, match="One turn"):
        distill.evaluate(target, ["lookup"], prompts=path)
