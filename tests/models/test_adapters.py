"""An adapter runs as it does in peft, or is refused with the way out."""

import shutil

import peft
import pytest
import torch
import transformers

import distill
from distill.export.tokenizer import tokenizer_of
from distill.models.locating import locate
from tests import tiny
from tests.tiny import tuned

pytestmark = pytest.mark.filterwarnings("ignore")
load = transformers.AutoModelForCausalLM.from_pretrained


def assert_runs_as_in_peft(base, adapter):
    with torch.no_grad():
        plain, expected = (
            model.eval()(input_ids=torch.tensor([tiny.TOKENS])).logits[0].numpy()
            for model in (load(base), peft.PeftModel.from_pretrained(load(base), adapter))
        )
    distill.export_gguf(adapter, path := adapter.with_suffix(".gguf"), quant="F32")
    assert tiny.error(tiny.llamacpp_logits(path), expected) < 0.01
    assert tiny.error(plain, expected) > 0.1


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("start", ["pissa", "olora", "gaussian", "orthogonal", "mica", "nora"])
def test_every_start_that_can_be_repeated(folder_of, tmp_path, kind, start):
    settings = {"target_modules": "all-linear", "use_rslora": kind == "gpt2"}
    adapter = tuned(folder_of(kind), tmp_path / "adapter", init_lora_weights=start, **settings)
    assert_runs_as_in_peft(folder_of(kind), adapter)


def test_gpt2s_matrices_are_transposed_whatever_the_flag_says(folder_of, tmp_path):
    adapter = tuned(folder_of("gpt2"), tmp_path / "adapter", target_modules=["attn.c_proj"])
    tiny.edit(adapter / "adapter_config.json", fan_in_fan_out=False)
    assert_runs_as_in_peft(folder_of("gpt2"), adapter)


@pytest.mark.parametrize(
    "change",
    [
        *({"init_lora_weights": x} for x in ("pissa_niter_4", "corda", "loftq", "lora_ga", "new")),
        {"alora_invocation_tokens": [7, 8]},
        {"layer_replication": [[0, 3], [2, 4]]},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"kasa_config": {"beta": 0.1}},
        {"use_qalora": True},
        {"peft_type": "ADALORA"},
    ],
    ids=str,
)
def test_any_other_maths_is_refused_by_name(folder_of, tmp_path, change):
    tiny.edit(tuned(folder_of(), tmp_path) / "adapter_config.json", **change)
    with pytest.raises(distill.DistillError, match=f"{next(iter(change))}.*merge_and_unload"):
        locate(tmp_path, weights=False)


@pytest.mark.parametrize("as_published", [True, False])
def test_an_adapter_of_a_model_that_sees(folder_of, tmp_path, as_published):
    text = load(folder_of("gemma3"))
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=text.config, vision_config=vision)
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(base := tmp_path / "base", save_original_format=as_published)
    settings = {"target_modules": ["q_proj", "v_proj", "lm_head"]}
    settings |= {"modules_to_save": ["language_model.norm", "multi_modal_projector"]}
    settings |= {"alpha_pattern": {"language_model.layers.1.self_attn.v_proj": 40}}
    assert_runs_as_in_peft(base, tuned(tiny.save_tokenizer(base), tmp_path / "adapter", **settings))


def test_a_quantised_base_is_refused_before_its_weights_come(folder_of, hub_with, tmp_path):
    base = shutil.copytree(folder_of(), tmp_path / "base")
    tiny.edit(base / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    fetched = hub_with([file.name for file in base.iterdir()], lambda _, name, __: base / name)
    settings = tuned(folder_of(), tmp_path / "adapter") / "adapter_config.json"
    tiny.edit(settings, base_model_name_or_path="owner/name-bnb-4bit")
    with pytest.raises(distill.DistillError, match=r"bitsandbytes.*set base_model_name_or_path"):
        locate(settings.parent)
    assert not [name for name in fetched if name.endswith(".safetensors")]


def test_an_adapter_follows_every_file_of_its_base(folder_of, tmp_path):
    base = shutil.copytree(folder_of(), tmp_path / "base")
    adapter = tuned(base, tmp_path / "adapter")
    assert tokenizer_of(adapter).file.get("tokenizer.chat_template") == tiny.CHATML
    (base / "chat_template.jinja").write_text("mended")
    assert tokenizer_of(adapter).file.get("tokenizer.chat_template") == "mended"
    (base / "additional_chat_templates").mkdir()
    (base / "additional_chat_templates/tool_use.jinja").write_text("tools")
    assert tokenizer_of(adapter).file.get("tokenizer.chat_template.tool_use") == "tools"
    tiny.edit(base / "generation_config.json", eos_token_id=[2, 77])
    assert 77 in tokenizer_of(adapter).end_tokens
    tiny.edit(base / "tokenizer_config.json", eos_token="<|im_start|>")
    assert tokenizer_of(adapter).eos == 1
    (adapter / "tokenizer_config.json").write_text('{"chat_template": "its own"}')
    assert tokenizer_of(adapter).file.get("tokenizer.chat_template") == "its own"


def test_a_model_and_an_adapter_in_one_folder_are_refused(folder_of, tmp_path):
    folder = shutil.copytree(folder_of(), tmp_path / "both")
    with pytest.raises(distill.DistillError, match="both a model and an adapter"):
        locate(tuned(folder_of(), folder))
