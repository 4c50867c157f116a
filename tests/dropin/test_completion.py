"""Characters of several tokens, and threads: the stock class gets both wrong."""

import sys
from concurrent.futures import ThreadPoolExecutor

import llama_cpp
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distill
from distill.dropin.answer import Answer
from distill.llamacpp import kernel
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
    answer = Answer(lambda tokens: data[: size * len(tokens)], stops)
    pieces = []
    while size * len(answer.tokens) < len(data) and not answer.stopped:
        pieces += answer.ready()
        answer.add(0)
    pieces += answer.rest()
    seen = data[: size * len(answer.tokens)].decode(errors="ignore")
    end = min((seen.index(stop) for stop in stops if stop in seen), default=len(text))
    assert "".join(piece for piece, _ in pieces) == answer.text == text[:end]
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


def test_threads_take_turns_and_a_stream_that_is_cut_into_says_so(llama):
    def ask(number, stream=False):
        prompt = tiny.TOKENS[number : number + 20]
        try:
            reply = llama(prompt, max_tokens=24, temperature=0, stream=stream)
            return streamed(reply if stream else [reply])
        except ValueError as error:
            assert stream and "was used since" in str(error)
            return expected[number]

    expected = list(map(ask, range(16)))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(16))) == expected
        assert list(pool.map(ask, range(16), [True, False] * 8)) == expected


def test_no_symbol_of_ggml_is_looked_up_on_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(llama_cpp.llama_cpp, "_lib", object())
    assert "Linux" in kernel._wrong_build()
