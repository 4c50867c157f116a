"""Models as people have them: each form works, or is refused by name with the way out."""

import json
import shlex
import shutil

import peft
import pytest
import torch
import transformers

import distill
from distill.decode.sampling import Sampler
from distill.engine.drafting import Drafting
from distill.eval.race import answer
from distill.llamacpp import Model, open_slot
from distill.models.locating import locate
from distill.models.weights import Weights, open_teacher
from distill.templates.template import Template
from tests import odd, tiny
from tests.markov import eager

NO_SYSTEM = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    + tiny.CHATML
)


def greedy_chat(target, **options):
    options = {"temperature": 0, "max_tokens": 12, "quiet": True} | options
    return distill.chat(target, prompt=options.pop("prompt", "Hello"), **options)


def test_an_ollama_blob_and_any_part_of_a_split(gguf_of, tmp_path, few_prompts):
    blob = shutil.copy(gguf_of(), tmp_path / f"sha256-{'0f' * 32}")
    first, *_, last = odd.split(gguf_of(), tmp_path)
    expected = greedy_chat(gguf_of())["messages"]
    assert greedy_chat(blob, draft=last)["messages"] == expected
    assert greedy_chat(last, draft="self")["messages"] == expected
    assert distill.Llama(last, verbose=False).n_vocab() == tiny.VOCAB
    (draft,) = distill.evaluate(last, [blob], prompts=few_prompts, max_tokens=8)["drafts"]
    assert draft["agreement"] > 0.9 and str(first) in shlex.split(draft["commands"]["llama-server"])
    assert distill.plan_run(blob)["fits"]
    first.unlink()
    with pytest.raises(distill.DistillError, match="Download every part"):
        greedy_chat(last)


def test_a_gguf_in_a_hub_repository(gguf_of, tmp_path, hub_with):
    (folder := tmp_path / "Q8_0").mkdir()
    parts = odd.split(gguf_of(), folder)
    shutil.copy(gguf_of(), tmp_path / "m.Q4_K_M.gguf")
    names = ["README.md", "mmproj-Q8_0.gguf", "m.Q4_K_M.gguf", *(f"Q8_0/{p.name}" for p in parts)]
    fetched = hub_with(names)
    assert locate("owner/repo/m.Q4_K_M.gguf") == locate("owner/repo:q4_k_m") == tmp_path / names[2]
    assert fetched == [names[2]]
    assert locate("owner/repo:Q8_0") == locate(f"owner/repo/{names[-1]}") == parts[0]
    assert fetched[1:] == names[3:]
    with pytest.raises(distill.DistillError, match=r"has these GGUFs: m.Q4_K_M.gguf, Q8_0/m-00001"):
        locate("owner/repo")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "alpha_pattern": {"o_proj": 3}}),
        ("qwen2", {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_rslora": True}),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
        ("llama", {"target_modules": ["embed_tokens"]}),
        ("llama", {"target_modules": ["lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["wte"]}),
        ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
)
def test_a_lora_adapter_is_pefts_model(folder_of, tmp_path, kind, settings):
    base = transformers.AutoModelForCausalLM.from_pretrained(folder_of(kind))
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=8, **settings)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data.normal_(0, 0.1)
    model.save_pretrained(adapter := tmp_path / "adapter")
    expected = model(torch.tensor([tiny.TOKENS])).logits[0].detach().numpy()
    assert distill.plan_run(adapter, size="50%", gpus="H100")["fits"]
    distill.export_gguf(adapter, tmp_path / "m.gguf", quant="F32")
    assert tiny.error(tiny.llamacpp_logits(tmp_path / "m.gguf"), expected) < 0.01
    assert tiny.error(tiny.transformers_logits(folder_of(kind)), expected) > 0.3
    config = json.loads((adapter / "adapter_config.json").read_text())
    for change, message in (
        ({"use_dora": True}, "merge_and_unload"),
        ({"base_model_name_or_path": "/gone"}, "names a base that is missing"),
    ):
        (adapter / "adapter_config.json").write_text(json.dumps(config | change))
        with pytest.raises(distill.DistillError, match=message):
            locate(adapter)


@pytest.mark.parametrize("make", [odd.sliding, odd.experts])
def test_a_family_that_cannot_be_cut_still_gets_a_student(
    folder_of, gguf_of, tmp_path, few_prompts, make
):
    target, small = make(gguf_of(), tmp_path / "m.gguf"), folder_of(num_hidden_layers=1)
    with pytest.raises(distill.DistillError, match="--student"):
        distill.plan_run(target, size="50%")
    assert distill.plan_run(target)["method"] in ("eagle3", "dspark")
    options = {"tokens": "2k", "out": tmp_path / "run", "prompts": few_prompts, "quant": "Q8_0"}
    curve = distill.run(target, student=small, **options)["run"]["stages"]["train"]["curve"]
    assert curve[-1]["kl"] < curve[0]["kl"]
    for draft in (tmp_path / "run/draft.gguf", "self"):
        drafted = greedy_chat(target, draft=draft, draft_max=3)
        assert drafted["messages"] == greedy_chat(target)["messages"]
        assert drafted["timings"][0]["draft_n"] > 0


def test_a_mixture_of_experts_is_planned_by_its_active_parameters(gguf_of, tmp_path):
    shape = open_teacher(odd.experts(gguf_of(), tmp_path / "m.gguf")).shape
    dense = Weights(gguf_of()).shape
    assert (shape.layers, shape.ffn) == (dense.layers, 2 * dense.ffn)


def test_rejected_tokens_leave_no_trace_beyond_a_sliding_window(gguf_of, tmp_path):
    target, greedy = open_slot(Model(odd.sliding(gguf_of(), tmp_path / "m")), 256, 1), Sampler(0, 0)
    plain = answer(target, tiny.TOKENS, 100, greedy, Drafting())
    target.rewind(0)
    drafted = answer(target, tiny.TOKENS, 100, greedy, eager(None))
    assert drafted.tokens == plain.tokens and drafted.counts.drafted > drafted.counts.accepted


def test_a_system_turn_is_folded_in_where_the_template_refuses_it(gguf_of):
    target = gguf_of(template=NO_SYSTEM)
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    assert "user\nBe brief.\n\nHello<" in Template(Model(target)).render(turns)
    assert "system\nBe brief.<" in Template(Model(gguf_of())).render(turns)
    folded = greedy_chat(target, prompt="Be brief.\n\nHello")
    assert greedy_chat(target, system="Be brief.")["messages"][-1] == folded["messages"][-1]


@pytest.mark.parametrize("template", [None, "{{ bos_token }}{{ messages[0].content }}"])
def test_chat_reads_the_prompt_that_training_does(gguf_of, tmp_path, template):
    """With one BOS, and as plain text for a base model."""
    target = odd.rewritten(
        gguf_of(template=template), tmp_path / "m", keys={"tokenizer.ggml.add_bos_token": True}
    )
    tokens = Template(model := Model(target)).encode([{"role": "user", "content": "Hello"}])
    assert tokens == [model.bos, *model.tokenize("Hello")]
    assert greedy_chat(target)["timings"][0]["prompt_n"] == len(tokens)


def test_refusals_name_the_form_and_the_way_out(folder_of, gguf_of, tmp_path, command):
    data, cases = gguf_of().read_bytes(), {}
    for number, piece in enumerate((data[:9000], data[9000:]), 1):
        (path := tmp_path / f"m.gguf.part{number}of2").write_bytes(piece)
        cases[path] = "Join them"
    cases[odd.rewritten(gguf_of(), tmp_path / "mmproj.gguf", "clip")] = "is an mmproj"
    cases[odd.rewritten(gguf_of(), tmp_path / "l", keys={"general.type": "adapter"})] = "LoRA"
    cases[odd.rewritten(gguf_of(), tmp_path / "new.gguf", "llama9")] = "llama9"
    cases[odd.rewritten(gguf_of(), tmp_path / "r.gguf", "mamba")] = "r.gguf"
    config = json.loads((folder_of() / "config.json").read_text())
    for method in ("gptq", "awq", "bitsandbytes", "MLX"):
        folder = shutil.copytree(folder_of(), tmp_path / str(len(cases)))
        how = {"quantization_config": {"quant_method": method}}
        how = {"quantization": {"bits": 4}} if method == "MLX" else how
        (folder / "config.json").write_text(json.dumps(config | how))
        cases[folder] = method
    folder = shutil.copytree(folder_of(), tmp_path / "lfs")
    next(folder.glob("*.safetensors")).write_text("version https://git-lfs.github.com/spec/v1\n")
    cases[folder] = "git lfs pull"
    pickled = shutil.ignore_patterns("*.safetensors*")
    folder = shutil.copytree(folder_of(), tmp_path / "pickled", ignore=pickled)
    (folder / "pytorch_model.bin").write_bytes(b"")
    cases[folder] = "pickled ones are never loaded"
    for model, message in cases.items():
        code, _, said = command("eval", "--target", model, "--draft", "lookup")
        assert code == 2 and message in said


def test_a_diffusion_target_is_refused_at_load(gguf_of, tmp_path):
    target = odd.rewritten(gguf_of(), tmp_path / "m.gguf", "dream")
    for load in (distill.plan_run, lambda path: distill.Llama(path, draft_model="lookup")):
        with pytest.raises(distill.DistillError, match="diffusion or encoder model"):
            load(target)
