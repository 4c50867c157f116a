"""With no option set, the server answers as llama-server does. The model's answers are known."""

import io
import json
from pathlib import Path

import openai
import pytest

from tests import upstream
from tests.scripted import END, scripted
from tests.server.serving import serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    scripts = ":WXYZ", "\n<think>Q</think>é"
    target = scripted(tmp_path_factory.mktemp("known"), *scripts, special=["<think>", "</think>"])
    with serving("--target", target, "--draft", "lookup") as client:
        yield client


def complete(client, prompt, **fields):
    fields = {"temperature": 0, "max_tokens": 9} | fields
    return client.completions.create(model="m", prompt=prompt, extra_body=fields).choices[0]


def chat(client, **fields):
    messages = [{"role": "user", "content": "Hello"}]
    fields = {"temperature": 0, "max_tokens": 9} | fields
    return client.chat.completions.create(model="m", messages=messages, extra_body=fields)


def tokens(client, text):
    url = str(client.base_url.join("/tokenize"))
    return client.post(url, cast_to=object, body={"content": text})["tokens"]


def test_thinking_comes_apart(client):
    message = chat(client).choices[0].message
    assert (message.reasoning_content, message.content) == ("Q", "é")


@pytest.mark.parametrize(
    "fields, text",
    [
        ({}, "WXYZ"),
        ({"repeat_penalty": 8}, "WX"),
        ({"repeat_penalty": 8, "repeat_last_n": 2}, "WXYZ"),
        ({"repeat_penalty": 8, "repeat_last_n": 0}, "WXYZ"),
        ({"repeat_penalty": 8, "repeat_last_n": -1}, "WX"),
    ],
)
def test_penalties_count_the_prompt(client, fields, text):
    assert complete(client, "Y:", **fields).text == text


def test_biases_and_samplers_are_taken_as_llama_server_writes_them(client):
    (y,) = tokens(client, "Y")
    for bias in ([[y, False]], [["Y", -100]], {"Y": False}, {str(y): -100}):
        assert complete(client, ":", logit_bias=bias).text == "WX"
    usual = "penalties dry top_n_sigma top_k typ_p top_p min_p xtc temperature".split()  # noqa: SIM905
    assert complete(client, ":", logit_bias=[], samplers=usual).text == "WXYZ"
    with pytest.raises(openai.BadRequestError, match="order"):
        complete(client, ":", samplers=usual[::-1])


@pytest.mark.parametrize("most", [0, 1])
@pytest.mark.parametrize("start", ["", "<|endoftext|>", "<|im_start|>user<|endoftext|>"])
def test_a_harness_can_score_a_continuation(client, start, most):
    def score(word):
        context, sent = tokens(client, start + ":"), tokens(client, f"{start}:{word}")
        scores = complete(client, sent, echo=True, logprobs=1, max_tokens=most).logprobs
        assert len(scores.tokens) == len(scores.token_logprobs) == len(sent) + most
        pairs = list(zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True))
        assert all(top[token] == logprob for token, logprob, top in pairs[1:])
        return sum(scores.token_logprobs[len(context) : len(sent)])

    assert score("WXYZ") == pytest.approx(0, abs=1e-3) and score("WXYK") < -20


@pytest.mark.parametrize("count", [0, 20])
def test_each_token_of_a_chat_has_its_bytes_and_every_alternative(client, count):
    reply = chat(client, logprobs=True, top_logprobs=count, logit_bias={"Q": -100, "</think>": 9})
    entries = reply.choices[0].logprobs.content
    assert [len(entry.top_logprobs) for entry in entries] == [count] * reply.usage.completion_tokens
    whole = chat(client, logprobs=True).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in whole) == "<think>Q</think>é".encode()


def test_alternatives_that_are_parts_of_characters_stay_apart(client):
    scores = complete(client, "</think>", logprobs=20).logprobs
    assert scores.tokens == ["bytes:\\xc3", "bytes:\\xa9", "<|im_end|>"]
    assert [len(top) for top in scores.top_logprobs] == [20] * 3
    assert tokens(client, scores.tokens[-1]) == [END]


@pytest.mark.skipif(not upstream.SOURCE, reason="`make test` fetches the templates")
def test_gpt_oss_gets_through_a_second_turn(tmp_path, command, monkeypatch):
    template = Path(upstream.SOURCE, "models/templates/openai-gpt-oss-120b.jinja").read_text()
    thinks, ends = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final"
    parts = [f"{thinks}Q", f"{ends}<|message|>Z"]  # Each is one token, so that none comes twice.
    script = "".join(["ant", *parts])  # "ant" is the prompt's last token.
    target = scripted(tmp_path, script, plain=parts, template=template)
    answer = {"role": "assistant", "reasoning_content": "Q", "content": "Z"}
    monkeypatch.setattr("sys.stdin", io.StringIO("One\nTwo\n"))
    code, out, _ = command("chat", "--target", target, "--temperature", 0, "--json")
    assert code == 0 and json.loads(out)["messages"][1::2] == [answer, answer]
