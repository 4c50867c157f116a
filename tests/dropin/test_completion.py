"""Characters of several tokens, and threads: the stock class gets both wrong."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import llama_cpp
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distill
from distill.engine.answer import Answer
from distill.llamacpp import kernel
from distill.llamacpp.kernel import trial
from tests import tiny

TEXTS = st.text("ab é東🎉", min_size=1, max_size=8)


@pytest.fixture(scope="module", params=[None, "lookup"])
def llama(gguf_of, request):
    return distill.Llama(gguf_of(), draft_model=request.param, n_ctx=256, verbose=False)


def streamed(chunks):
    return "".join(chunk["choices"][0]["text"] for chunk in chunks)


@given(
    text=TEXTS, stops=st.lists(st.text("ab東🎉", min_size=1, max_size=2)), size=st.integers(1, 5)
)
def test_pieces_make_up_the_text_before_the_first_stop(text, stops, size):
    data = text.encode()
    answer, pieces, read = Answer(stops), [], 0
    while read < len(data) and not answer.stopped:
        pieces += answer.ready()
        answer.add(data[read : (read := read + size)])
    pieces += answer.rest()
    seen = data[:read].decode(errors="ignore")
    end = min((seen.index(stop) for stop in stops if stop in seen), default=len(text))
    assert "".join(piece for piece, _ in pieces) == text[:end]
    assert answer.stopped == any(stop in text for stop in stops)


@given(text=TEXTS, most=st.integers(1, 40))
def test_a_stream_is_the_whole_answer_within_max_tokens(llama, text, most):
    grammar = llama_cpp.LlamaGrammar.from_string(f'root ::= "{text}"')
    options = {"temperature": 0, "grammar": grammar, "max_tokens": most}
    whole = llama("Say", **options)
    choice, count = whole["choices"][0], whole["usage"]["completion_tokens"]
    assert count == most if choice["finish_reason"] == "length" else choice["text"] == text
    assert count <= most and text.startswith(choice["text"])
    assert streamed(llama("Say", stream=True, **options)) == choice["text"]


def test_a_bias_does_not_switch_off_a_processor(llama):
    calls = []
    processors = llama_cpp.LogitsProcessorList([lambda _, logits: calls.append(1) or logits])
    (token,) = llama.tokenize(b"q", add_bos=False)
    reply = llama("Say", max_tokens=3, logit_bias={token: 99}, logits_processor=processors)
    assert reply["choices"][0]["text"] == "qqq" and len(calls) == 3 and len(processors) == 1


@pytest.mark.parametrize("options", [{}, {"echo": True}])
def test_the_prompt_is_the_stock_classs(gguf_of, llama, options):
    stock = llama_cpp.Llama(str(gguf_of()), n_ctx=256, verbose=False)
    options |= {"max_tokens": 3, "logit_bias": {llama.tokenize(b"q", add_bos=False)[0]: 99}}
    ours, theirs = (model("Say <|im_start|>", **options) for model in (llama, stock))
    assert (ours["choices"], ours["usage"]) == (theirs["choices"], theirs["usage"])
    count = ours["usage"]["prompt_tokens"]
    assert llama.input_ids[:count].tolist() == stock.input_ids[:count].tolist()


def test_threads_take_turns(llama):
    def ask(number):
        return streamed([llama(tiny.TOKENS[number : number + 20], max_tokens=24, temperature=0)])

    expected = list(map(ask, range(16)))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(16))) == expected and len(set(expected)) > 1


def test_a_stream_that_is_cut_into_says_so(llama):
    (token,) = llama.tokenize(b"q", add_bos=False)
    stream = llama("Say", max_tokens=24, logit_bias={token: 99}, stream=True)
    assert streamed([next(stream), next(stream)]) == "qq"
    llama("Something else", max_tokens=1)
    with pytest.raises(ValueError, match="was used since"):
        next(stream)


@pytest.mark.skipif(not kernel.suitable(), reason="the kernel is not used here")
def test_on_another_system_a_kernel_that_fails_its_trial_is_left_out(
    gguf_of, monkeypatch, tmp_path
):
    monkeypatch.setenv("DISTILL_CACHE", str(tmp_path))
    monkeypatch.delenv(kernel.SWITCH, raising=False)
    monkeypatch.setattr(trial, "sys", SimpleNamespace(platform="win32", executable="false"))
    monkeypatch.setattr(trial, "speedup", trial.speedup.__wrapped__)
    llama = distill.Llama(gguf_of(), draft_model="lookup", verbose=False)
    assert llama("Say", max_tokens=3)["usage"]["total_tokens"] > 1 and not llama._workspace
    assert "failed its trial" in kernel.obstacle()
