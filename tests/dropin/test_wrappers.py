"""Programs that others wrote for the stock class: LangChain, and its handlers of pictures."""

import ctypes

import llama_cpp
import numpy as np
import pytest
from langchain_community.chat_models import ChatLlamaCpp
from langchain_community.llms import LlamaCpp

import distill
from tests import tiny
from tests.scripted import scripted
from tests.stock import StockLlama

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

PROMPT = "a b c d e f " * 4
SETTINGS = {"temperature": 0, "max_tokens": 20, "verbose": False}


def said(wrapper):
    whole, pieces = wrapper.invoke(PROMPT), list(wrapper.stream(PROMPT))
    whole, *pieces = (getattr(part, "content", part) for part in (whole, *pieces))
    return whole, "".join(pieces)


@pytest.mark.parametrize("wrapper", [LlamaCpp, ChatLlamaCpp])
def test_langchain_takes_our_draft_and_our_class(gguf_of, monkeypatch, wrapper):
    path = str(gguf_of("qwen2"))
    monkeypatch.setattr(llama_cpp, "Llama", StockLlama)
    expected, _ = said(wrapper(model_path=path, **SETTINGS))
    draft = distill.GGUFDraft(path, draft_max=12)
    extra = {"logits_all": True, "model_kwargs": {"draft_model": draft}}
    assert said(wrapper(model_path=path, **extra, **SETTINGS))[0] == expected
    llama = distill.Llama(path, draft_model=path, draft_max=3, verbose=False)
    ours = wrapper.model_construct(client=llama, model_path=path, **SETTINGS)
    assert said(ours) == (expected, expected)
    assert draft.speculation.accepted and llama.speculation.accepted


@pytest.mark.parametrize("n_batch", [1, 2, 5])
def test_a_step_never_outgrows_the_stock_classs_batch(gguf_of, n_batch):
    path, options = str(gguf_of("qwen2")), {"logits_all": True, "n_batch": n_batch}
    plain, drafted = (
        StockLlama(path, draft_model=draft, verbose=False, **options)(PROMPT, temperature=0)
        for draft in (None, distill.GGUFDraft(path, draft_max=9))
    )
    assert drafted["choices"] == plain["choices"]


def test_a_stock_class_that_would_fail_past_512_tokens_is_refused(gguf_of):
    draft = distill.GGUFDraft(gguf_of())
    with pytest.raises(ValueError, match="logits_all=True"):
        StockLlama(str(gguf_of()), draft_model=draft, verbose=False, n_ctx=1024)(PROMPT)


def test_a_drafts_extra_tokens_never_reach_the_stock_class(gguf_of):
    plain, drafted = (
        StockLlama(str(gguf_of()), draft_model=draft, logits_all=True)(PROMPT, temperature=0)
        for draft in (None, distill.GGUFDraft(gguf_of(vocab_size=768), draft_max=5))
    )
    assert drafted["choices"] == plain["choices"]


def with_picture(llama, seed):
    """Does what the handlers do: vectors go into the cache, and their ids stay unwritten."""
    llama.reset()
    llama.input_ids[:] = 10**9
    llama.eval(tiny.TOKENS[:5])
    rows, width = 6, llama.n_embd()
    vectors = np.random.default_rng(seed).normal(size=(rows, width)).astype(np.float32)
    batch = llama_cpp.llama_batch_ext_init(llama.ctx)
    for row, vector in enumerate(vectors):
        llama_cpp.llama_batch_ext_add(batch, 0)
        floats = vector.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        llama_cpp.llama_batch_ext_set_embd_token(batch, row, llama_cpp.llama_embd(floats, 1, width))
        llama_cpp.llama_batch_ext_set_pos(batch, row, (llama_cpp.llama_pos * 4)(*[5 + row] * 3, 0))
    assert not llama_cpp.llama_process(llama.ctx, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, batch)
    llama_cpp.llama_batch_ext_free(batch)
    llama.n_tokens += rows
    llama.eval(tiny.TOKENS[5:8])
    prompt = llama.input_ids[: llama.n_tokens].tolist()
    return llama.create_completion(prompt, max_tokens=8, temperature=0)["choices"][0]["text"]


@pytest.mark.parametrize("options", [{}, {"draft_model": "lookup"}, {"logits_all": True}], ids=str)
@pytest.mark.parametrize("name", ["qwen35", "qwen3"])
def test_a_picture_is_not_lost(converted, name, options):
    path = str(converted / f"{name}.gguf")
    ours, stock = distill.Llama(path, verbose=False, **options), StockLlama(path, verbose=False)
    expected = [with_picture(stock, seed) for seed in range(2)]
    assert [with_picture(ours, seed) for seed in range(2)] == expected and len(set(expected)) == 2


@pytest.mark.parametrize("spm_infill", [False, True])
def test_a_suffix_goes_between_the_models_infill_tokens(tmp_path, gguf_of, spm_infill):
    marks = before, after, middle = [f"<|fim_{part}|>" for part in ("prefix", "suffix", "middle")]
    llama = distill.Llama(scripted(tmp_path, f"{middle}XY", special=marks), spm_infill=spm_infill)
    reply = llama("a", suffix="b", temperature=0)
    read = llama.detokenize(llama.input_ids[:5].tolist(), special=True).decode()
    parts = [f"{before}a", f"{after}b"][:: -1 if spm_infill else 1]
    assert reply["choices"][0]["text"] == "XY" and read == "".join(parts) + middle
    with pytest.raises(ValueError, match="no infill tokens"):
        distill.Llama(gguf_of())("a", suffix="b")
