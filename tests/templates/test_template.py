"""No system turn is lost, and a chat model is given a chat format although its file has none."""

import ctypes
import json
from pathlib import Path

import llama_cpp
import pytest
from gguf import GGUFValue, GGUFValueType
from hypothesis import given
from hypothesis import strategies as st

from distill.export.tokenizer import load_vocabulary, tokenizer_of, vocabulary_keys
from distill.llamacpp import Model
from distill.templates.fallback import FORMATS
from distill.templates.prompting import Prompter
from distill.templates.template import PROBE_TOOL, Template
from tests import odd, upstream

needs_source = pytest.mark.skipif(not upstream.SOURCE, reason="`make test` fetches the templates")
MODELS = Path(upstream.SOURCE or "", "models")
HELLO = [{"role": "user", "content": "Hello"}]
LOSE_LATER_ONES = [
    *("openai-gpt-oss-120b", "HuggingFaceTB-SmolLM3-3B", "MiniMax-M2", "NVIDIA-Nemotron-Nano-v2"),
    *("Qwen3.5-4B", "mistralai-Ministral-3-14B-Reasoning-2512"),
    *("Mistral-Small-3.2-24B-Instruct-2506", "mistralai-Mistral-Nemo-Instruct-2407"),
    *("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "google-gemma-2-2b-it"),
]


def said(*turns):
    return [{"role": role, "content": text} for role, text in turns]


@pytest.fixture(scope="module")
def words(gguf_of):
    return Model(gguf_of(), vocab_only=True)


def template_of(words, name):
    return Template(words, source=(MODELS / f"templates/{name}.jinja").read_text())


@needs_source
@pytest.mark.parametrize("name", LOSE_LATER_ONES)
def test_every_system_turn_reaches_the_model_once_and_in_order(words, name):
    prompter = Prompter(template_of(words, name))

    @given(
        places=st.lists(st.integers(0, 3), min_size=1, max_size=4),
        role=st.sampled_from(["system", "developer"]),
        tools=st.sampled_from([[], [PROBE_TOOL]]),
    )
    def check(places, role, tools):
        turns = said(("user", "Hello"), ("assistant", "Yes"), ("user", "Go on"))
        for n, place in enumerate(sorted(places)):
            turns.insert(place + n, {"role": role, "content": f"Rule-{n}"})
        text = prompter.render(turns, tools, {})
        assert [rule[0] for rule in text.split("Rule-")[1:]] == list("0123"[: len(places)])

    check()


@needs_source
def test_a_later_system_turn_stays_in_place_where_it_is_taken(words):
    turns = said(("system", "One"), ("user", "Hi"), ("assistant", "Yes"), ("developer", "Two"))
    kept = template_of(words, "Qwen-Qwen2.5-7B-Instruct").render(turns + HELLO)
    assert "Yes<|im_end|>\n<|im_start|>system\nTwo<|im_end|>" in kept
    merged = template_of(words, "Qwen3.5-4B").render(turns + HELLO)
    assert merged.startswith("<|im_start|>system\nOne\n\nTwo<|im_end|>\n<|im_start|>user\nHi")


CHAT = said(("system", "Be brief"), ("user", "Hi"), ("assistant", "Yes"), ("user", "Go on"))
IN_LLAMA_CPP = {
    "Phi-4": "phi4",
    "ChatML": "chatml",
    "Llama 3": "llama3",
    "Llama 4": "llama4",
    "Gemma": "gemma",
    "Phi-3": "phi3",
    "Granite": "granite",
}
AS_TEMPLATES = {
    "Gemma 4": "google-gemma-4-31B-it",
    "gpt-oss": "openai-gpt-oss-120b",
    "Mistral": "mistralai-Mistral-Nemo-Instruct-2407",
}


@needs_source
@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.name)
def test_each_format_is_as_llama_cpp_has_it(words, form):
    ours = Template(words, source=form.source)
    if form.name in AS_TEMPLATES:  # These add a BOS, a preamble or an empty thought.
        theirs = template_of(words, AS_TEMPLATES[form.name]).render(CHAT[1:])
        assert ours.render(CHAT[1:]) in theirs.replace("<|im_end|>", "</s>")
        return
    turns = (llama_cpp.llama_chat_message * 4)(*(tuple(map(str.encode, m.values())) for m in CHAT))
    text = ctypes.create_string_buffer(1000)
    name = IN_LLAMA_CPP[form.name].encode()
    size = llama_cpp.llama_chat_apply_template(name, turns, 4, True, text, len(text))
    assert ours.render(CHAT) == text.raw[:size].decode()


@needs_source
@pytest.mark.parametrize(
    ("vocabulary", "end", "start"),
    [
        ("qwen2", "<|im_end|>", "<|im_start|>user\nHello"),
        ("qwen2", "<|endoftext|>", "Hello"),
        ("llama-bpe", "<|eot_id|>", "<|start_header_id|>user<|end_header_id|>\n\nHello"),
        ("llama-bpe", "<|end_of_text|>", "Hello"),
        ("phi-3", "<|end|>", "<|user|>\nHello"),
        ("gpt-2", "<|endoftext|>", "Hello"),
    ],
)
def test_the_end_token_tells_a_chat_model_from_its_base(vocabulary, end, start):
    keys = vocabulary_keys(MODELS / f"ggml-vocab-{vocabulary}.gguf")
    keys.pop("tokenizer.chat_template", None)
    token = keys["tokenizer.ggml.tokens"].value.index(end)
    keys["tokenizer.ggml.eos_token_id"] = GGUFValue(token, GGUFValueType.UINT32)
    assert Template(load_vocabulary(keys)).render(HELLO).startswith(start)


def test_a_base_model_continues_plain_text(pretrained, gguf_of):
    assert Template(Model(gguf_of("gpt2", template=None))).render(HELLO) == "Hello"
    assert Template(tokenizer_of(pretrained("distilgpt2"))).render(HELLO) == "Hello"


CHATML = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
ENDS_AS_A_BASE = {"tokenizer.chat_template": "", "tokenizer.ggml.eos_token_id": 0}


@pytest.mark.parametrize(
    ("name", "text"),
    [("Tiny 1B Instruct", CHATML), ("tiny-3-4b-it", CHATML), ("Tiny", "Hello"), ("Bits", "Hello")],
)
def test_a_models_name_may_tell_instead(gguf_of, tmp_path, capsys, name, text):
    path = odd.rewritten(gguf_of(), tmp_path / "m", keys=ENDS_AS_A_BASE | {"general.name": name})
    assert Template(Model(path)).render(HELLO) == text
    assert ("ChatML" if text == CHATML else "plain text") in capsys.readouterr().err


@pytest.mark.parametrize(
    ("template", "text"),
    [("<|im_start|>user\n{{ .Prompt }}<|im_end|>", CHATML), ("{{ .Prompt }}", "Hello")],
)
def test_ollamas_own_template_may_tell_instead(gguf_of, tmp_path, template, text):
    (blobs := tmp_path / "blobs").mkdir()
    (tags := tmp_path / "manifests/registry/library/tiny").mkdir(parents=True)
    odd.rewritten(gguf_of(), blobs / "sha256-aa", keys=ENDS_AS_A_BASE)
    (blobs / "sha256-bb").write_text(template)
    (blobs / "sha256-dd").write_text("<|im_start|><|im_end|>")
    (tags / "broken").write_text("{")
    for tag, digests in {"another": ("cc", "dd"), "latest": ("aa", "bb")}.items():
        layers = [
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
            for kind, digest in zip(("model", "template"), digests, strict=True)
        ]
        (tags / tag).write_text(json.dumps({"layers": layers}))
    assert Template(Model(blobs / "sha256-aa")).render(HELLO) == text
