"""Drafts that others made: multi-token heads, Gemma 4's assistant, DFlash, DSpark and EAGLE-3."""

import json
import os
import re
import shutil
from itertools import islice
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pytest
from gguf import GGUFValue, GGUFValueType

import distill
from benchmarks.servers import serving
from distill.decode.timing import Timings
from distill.engine.ready import published_heads
from distill.formats.gguf_file import GGUFFile
from distill.formats.gguf_writer import LazyTensor, write_gguf
from distill.llamacpp import kernel
from distill.llamacpp.bindings import architectures
from tests import tiny, upstream

LLAMA_SERVER = os.environ.get("LLAMA_SERVER")
PROMPTS = [np.random.default_rng(seed).integers(5, tiny.VOCAB, 40).tolist() for seed in range(4)]
PAIRS = [
    ("qwen35", "mtp", "mtp"),
    ("apart/qwen35", "apart/mtp-qwen35.gguf", "mtp"),
    ("mimo2", "mtp", "mtp"),
    ("gemma4", "assistant.gguf", "mtp"),
    ("qwen3", "dflash.gguf", "dflash"),
    ("qwen35", "dflash-hybrid.gguf", "dflash"),
    ("qwen3", "dspark.gguf", "dflash"),
    ("qwen3", "dflash2.gguf", "dflash"),
    ("qwen3", "specforge.gguf", "eagle3"),
    ("qwen35", "speculators.gguf", "eagle3"),
]


@pytest.fixture(params=PAIRS, ids=lambda pair: "-".join(pair[:2]))
def pair(request, converted):
    target, draft, kind = request.param
    return converted / f"{target}.gguf", draft if draft == "mtp" else converted / draft, kind


def written(llama, prompt, tokens=60):
    text = llama(prompt, max_tokens=tokens, temperature=0)["choices"][0]["text"]
    return text, llama.speculation.drafted, llama.speculation.accepted


def test_greedy_output_is_plain_decodings(pair):
    target, draft, _ = pair
    llama = distill.Llama(target, draft_model=draft, verbose=False)
    accepted = 0
    for prompt in PROMPTS:
        answers = {}
        for llama.draft_max in (0, 1, 3, 9, None):
            answers[llama.draft_max] = written(llama, prompt)
        assert len({text for text, _, _ in answers.values()}) == 1
        accepted += answers[1][2] / answers[1][1] / len(PROMPTS)
    assert 0.1 < accepted < 0.9
    assert llama(PROMPTS[0], max_tokens=600, temperature=1)["usage"]["total_tokens"] <= 512
    llama.close()


@pytest.mark.skipif(not LLAMA_SERVER, reason="$LLAMA_SERVER names no llama-server")
def test_drafted_and_accepted_counts_are_llama_servers(pair, monkeypatch):
    monkeypatch.setenv(kernel.SWITCH, "off")  # With other rounding, a near-tie can fall otherwise.
    assert_counts_are_llama_servers(*pair)


@pytest.mark.skipif(not LLAMA_SERVER, reason="$LLAMA_SERVER names no llama-server")
@pytest.mark.parametrize("method", ["eagle3", "dspark"])
def test_our_own_heads_draft_there_as_they_do_here(gguf_of, tmp_path, monkeypatch, method):
    monkeypatch.setenv(kernel.SWITCH, "off")
    distill.run(gguf_of(), method=method, tokens="3k", quant="F32", out=tmp_path, until="export")
    assert_counts_are_llama_servers(gguf_of(), tmp_path / "draft.gguf", method)


def assert_counts_are_llama_servers(target, draft, kind):
    flags = ["--spec-type", f"draft-{kind}", "--spec-draft-n-max", 3, "--spec-draft-p-min", 0]
    # Its checkpoints split a hybrid's prompt, which changes what its own EAGLE-3 head guesses.
    flags += ["--ctx-checkpoints", 0]
    flags += [] if draft == "mtp" else ["-md", draft]
    llama = distill.Llama(target, draft_model=draft, draft_max=3, verbose=False)
    with serving([LLAMA_SERVER, "-m", target, "-c", 512, "-np", 1, "-fa", "off", *flags]) as url:
        for prompt in PROMPTS:
            body = {"prompt": prompt, "n_predict": 60, "temperature": 0, "cache_prompt": False}
            request = Request(f"{url}/completion", json.dumps(body).encode())
            reply = json.load(build_opener(ProxyHandler({})).open(request))
            counts = reply["timings"]["draft_n"], reply["timings"]["draft_n_accepted"]
            text = reply["content"].replace("\ufffd", "")  # The stock class drops broken bytes.
            assert written(llama, prompt) == (text, *counts)


def test_eval_measures_it_and_prints_llama_servers_command(pair, few_prompts):
    target, draft, kind = pair
    report = distill.evaluate(target, [draft], prompts=few_prompts, max_tokens=80, draft_max=1)
    (found,) = report["drafts"]
    assert (found["kind"], found["identical"]) == (kind, 1)
    assert found["agreement"] == pytest.approx(found["acceptance"], abs=0.15)
    assert f"--spec-type draft-{kind}" in found["commands"]["llama-server"]
    assert ("-md" in found["commands"]["llama-server"]) == (draft != "mtp")


def test_the_wrong_target_is_refused(pair, converted, gguf_of):
    _, draft, kind = pair
    wrong = converted / "mamba.gguf" if kind == "mtp" else gguf_of(hidden_size=64)
    with pytest.raises(ValueError, match=r"can't draft for|has no multi-token head"):
        distill.Llama(wrong, draft_model=draft, verbose=False)
    if draft != "mtp":
        assert not distill.check_draft(wrong, draft)["compatible"]
        assert distill.check_draft(pair[0], draft)["compatible"]
        with pytest.raises(ValueError, match="only a head"):
            distill.Llama(draft, verbose=False)


@pytest.mark.parametrize(("name", "target"), [("specforge", "qwen3"), ("speculators", "qwen35")])
def test_an_eagle3_folder_converts_as_upstream_does(converted, name, target, tmp_path):
    folder, target = converted / name, converted / f"{target}.gguf"
    distill.export_gguf(folder, tmp_path / "ours.gguf", match=target, quant="F32")
    ours, theirs = GGUFFile(tmp_path / "ours.gguf"), GGUFFile(converted / f"{name}.gguf")
    for key, field in theirs.metadata.items():
        assert not key.startswith("eagle3.") or ours.get(key) == field.value, key
    assert ours.tensors.keys() == theirs.tensors.keys()
    assert all(tensor.equals(theirs.tensors[name]) for name, tensor in ours.tensors.items())
    assert distill.check_draft(target, folder)["compatible"]
    assert written(distill.Llama(target, draft_model=folder, draft_max=1), PROMPTS[0])[2] > 2


@pytest.mark.parametrize(("listed", "read"), [([1, 2, 4], [2, 3, 5]), ([2, 3, 5], [2, 3, 5])])
def test_specforge_lists_the_layers_whose_outputs_it_reads(converted, tmp_path, listed, read):
    folder = shutil.copytree(converted / "specforge", tmp_path / "head")
    tiny.edit(folder / "config.json", eagle_config={"eagle_aux_hidden_state_layer_ids": listed})
    distill.export_gguf(folder, tmp_path / "head.gguf", match=converted / "qwen3.gguf")
    assert GGUFFile(tmp_path / "head.gguf").setting("target_layers") == read


def test_a_head_needs_only_ids_that_mean_the_same(converted, tmp_path, capsys):
    target = Path(shutil.copy(converted / "qwen3.gguf", tmp_path))
    file = GGUFFile(converted / "specforge.gguf")
    tokens = file.get("tokenizer.ggml.tokens")
    tensors = {name: LazyTensor(t.dims, t.type, t.copy) for name, t in file.tensors.items()}
    for name, own in (("renamed", [*tokens[:-1], "<new>"]), ("foreign", tokens[::-1])):
        keys = file.metadata | {"tokenizer.ggml.tokens": GGUFValue(own, GGUFValueType.ARRAY)}
        write_gguf(tmp_path / f"eagle3-{name}.gguf", "eagle3", keys, tensors)
    foreign, renamed = sorted(tmp_path.glob("eagle3-*"))
    assert distill.check_draft(target, renamed)["compatible"]
    assert written(distill.Llama(target, draft_model=renamed, draft_max=1), PROMPTS[0])[2] > 2
    assert not distill.check_draft(target, foreign)["compatible"]
    assert published_heads(target, target) == [str(renamed)]
    assert f"{foreign} is left out" in capsys.readouterr().err


def test_folders_that_cannot_be_run_say_why(converted, tmp_path):
    target = converted / "qwen3.gguf"
    odd = shutil.copytree(converted / "dflash", tmp_path / "odd")
    tiny.edit(odd / "config.json", rope_is_neox_style=False)
    with pytest.raises(ValueError, match=r"convert_hf_to_gguf.py .*odd --target-model-dir"):
        distill.Llama(target, draft_model=odd)
    with pytest.raises(distill.DistillError, match=r"convert_hf_to_gguf.py .*lfm2 --outtype"):
        distill.plan_run(converted / "lfm2")
    tiny.edit(
        shutil.copytree(converted / "specforge", tmp_path / "new") / "config.json", fc_norm=True
    )
    with pytest.raises(ValueError, match="can't run a head with fc_norm"):
        distill.Llama(target, draft_model=tmp_path / "new")


def test_mtp_finds_a_head_beside_the_target(converted):
    llama = distill.Llama(converted / "apart/qwen35.gguf", draft_model="mtp", verbose=False)
    assert Path(llama.draft_model).name == "mtp-qwen35.gguf"


def test_mtp_fetches_one_sidecar_of_a_hub_repository(converted, hub_with, tmp_path):
    files = {
        "m-Q4_K_M.gguf": "qwen35",
        "mtp-m-BF16.gguf": "mtp-qwen35",
        "mtp-m-Q8_0.gguf": "mtp-qwen35",
    }

    def download(repo, name, revision):
        return shutil.copy(converted / "apart" / f"{files[name]}.gguf", tmp_path / name)

    fetched = hub_with(list(files), download)
    chat = distill.chat("owner/m:Q4_K_M", "mtp", "Hi", max_tokens=9, draft_max=1, quiet=True)
    assert chat["timings"][0]["draft_n"]
    assert set(fetched) == {"m-Q4_K_M.gguf", "mtp-m-Q8_0.gguf"}


def test_suppressed_tokens_are_never_written(converted, tmp_path):
    file = GGUFFile(converted / "gemma4.gguf")
    banned = GGUFValue(upstream.LIVE, GGUFValueType.ARRAY, GGUFValueType.INT32)
    tensors = {name: LazyTensor(t.dims, t.type, t.copy) for name, t in file.tensors.items()}
    keys = file.metadata | {"tokenizer.ggml.suppress_tokens": banned}
    write_gguf(tmp_path / "banned.gguf", "gemma4", keys, tensors)
    used = [
        set(islice(distill.Llama(path, verbose=False).generate(PROMPTS[0], temp=1), 60))
        for path in (file.parts[0], tmp_path / "banned.gguf")
    ]
    assert [tokens.isdisjoint(banned.value) for tokens in used] == [False, True]


def test_a_head_that_was_not_loaded_is_refused(converted):
    llama = distill.Llama(converted / "qwen35.gguf", draft_model="lookup", verbose=False)
    llama.draft_model = "mtp"
    with pytest.raises(ValueError, match="loaded without its multi-token head"):
        written(llama, PROMPTS[0])


def test_the_plan_and_the_report_count_them_as_rivals(converted, few_prompts, tmp_path):
    for name in ("qwen35", "dflash-hybrid", "assistant"):
        shutil.copy(converted / f"{name}.gguf", tmp_path)
    target, beside = tmp_path / "qwen35.gguf", str(tmp_path / "dflash-hybrid.gguf")
    options = {"tokens": "2k", "quant": "F16", "prompts": few_prompts}
    report = distill.run(target, out=tmp_path / "run", **options)
    assert report["run"]["plan"]["auditioned"] == ["mtp", beside]
    assert [draft["name"] for draft in report["drafts"]] == ["draft.gguf", "mtp", beside, "lookup"]


@pytest.mark.parametrize(("cost", "chosen"), [(0.01, "mtp"), (50, "lookup")])
def test_auto_takes_the_fastest_and_says_so(
    converted, cost, chosen, command, monkeypatch, tmp_path
):
    timings = Timings(0.01, [1.0] * 16, [cost])
    monkeypatch.setattr("distill.eval.audition.time_steps", lambda *_: timings)
    monkeypatch.setenv("DISTILL_CACHE", str(tmp_path / "cache"))
    target = shutil.copy(converted / "qwen35.gguf", tmp_path)
    code, _, said = command("chat", "--target", target, "--draft", "auto", "--max-tokens", 9, "Hi")
    assert (code, f"auto chose {chosen}" in said) == (0, True)
    assert distill.Llama(target, draft_model="auto", verbose=False).draft_model == chosen


@pytest.mark.skipif(not upstream.SOURCE, reason="`make test` fetches llama.cpp's source for this")
def test_the_lists_of_architectures_are_llamacpps():
    source = Path(upstream.SOURCE, "src")

    def found(pattern, name):
        return dict(re.findall(pattern, (source / name).read_text(), re.DOTALL))

    names = found(r'LLM_ARCH_(\w+),\s*"([^"]+)"', "llama-arch.cpp")
    classes = found(r"LLM_ARCH_(\w+):\s*return new llama_model_(\w+)", "llama-model.cpp")
    borrowed = found(
        r"struct llama_model_(\w+) :(?:(?!\nstruct ).)*?using graph = llama_model_(\w+)::",
        "models/models.h",
    )
    files = [path.read_text() for path in source.glob("models/*.cpp")]

    def having(words):
        builders = {
            name
            for text in files
            if words in text
            for name in re.findall(r"llama_model_(\w+)::build_arch_graph", text)
        }
        return {
            names[key] for key, name in classes.items() if {name, borrowed.get(name)} & builders
        }

    assert having("t_layer_inp[il]") - {"llama-embed"} == architectures.LAYER_INPUTS
    assert having("t_layer_inp[n_layer]") == architectures.LAST_OUTPUT
    assert having("t_h_nextn") >= architectures.NEXTN
    assert having("DECODER_MTP") >= architectures.MTP
    several = having("nextn_layer_offset") - having("n_layer_nextn == 1")
    assert several == architectures.SEVERAL_MTP_HEADS
    assert having("n_no_rope_layer_step") == architectures.ROPELESS_EVERY.keys()
