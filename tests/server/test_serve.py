"""`distill serve` as a process on loopback, through the real `openai` client."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from distill.templates.messages import Message
from tests.server.serving import KEY, serving
from tests.stock import StockLlama

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of completions

ASK = [{"role": "user", "content": "Describe the sea in three sentences."}]
SCHEMA = {"type": "object", "properties": {"red": {"type": "boolean"}}, "required": ["red"]}
ENDLESS = {"model": "m", "prompt": "1, 2,", "max_tokens": 4000, "logit_bias": {0: -100, 2: -100}}


@pytest.fixture(scope="module")
def path(steady_target):
    return steady_target


@pytest.fixture(scope="module")
def client(path):
    flags = "--api-key", KEY, "--context", 4096
    with serving("--target", path, "--draft", path, "--draft-max", 2, *flags) as client:
        yield client


@pytest.fixture(scope="module")
def stock(path):
    llama = StockLlama(str(path), verbose=False, n_threads=2)

    def answer(messages, **options):
        (choice,) = llama.create_chat_completion(messages, **options)["choices"]
        return choice["message"]["content"]

    return answer


def chat(client, messages=ASK, **options):
    options = {"temperature": 0, "max_tokens": 12} | options
    return client.chat.completions.create(model="any", messages=messages, **options)


def health(client):
    keyless = client.with_options(api_key="wrong")
    return keyless.get(str(client.base_url.join("/health")), cast_to=object)


def test_answers_are_the_stock_classs_whole_or_streamed(client, stock):
    whole, expected = chat(client), stock(ASK, temperature=0, max_tokens=12)
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True})
    assert whole.choices[0].message.content == expected
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.completion_tokens == whole.usage.completion_tokens == 12
    for timings in (whole.timings, chunks[-1].timings):
        assert (
            timings["predicted_n"] == 12 and 0 < timings["draft_n_accepted"] <= timings["draft_n"]
        )
        assert min(timings["prompt_n"], timings["prompt_ms"], timings["predicted_ms"]) > 0
    seeded = chat(client, temperature=0.9, seed=7).choices[0].message.content
    assert seeded == stock(ASK, temperature=0.9, max_tokens=12, seed=7)


def test_a_request_may_set_the_draft_length_for_itself(client):
    drafted = [
        chat(client, extra_body={"draft_max": length}).timings["draft_n"]
        for length in (0, 10, None)
    ]
    assert drafted == [0, 10, 7]
    assert chat(client, extra_body={"draft_max": "auto"}).usage.completion_tokens == 12


def test_completions_models_logprobs_schemas_and_tools(client, path):
    assert [model.id for model in client.models.list()] == [path.name]
    options = {"model": "m", "prompt": "1, 2, 3,", "temperature": 0, "stop": "6", "logprobs": 2}
    (choice,) = client.completions.create(**options).choices
    assert (choice.text, choice.finish_reason) == (" 4, 5, ", "stop")
    assert len(choice.logprobs.top_logprobs[0]) == 2
    parts = [{"role": "user", "content": [{"type": "text", "text": ASK[0]["content"]}]}]
    (scored,) = chat(client, parts, logprobs=True).choices
    assert "".join(entry.token for entry in scored.logprobs.content) == scored.message.content
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
    assert "red" in json.loads(chat(client, response_format=form).choices[0].message.content)
    tools = [{"type": "function", "function": {"name": "paint", "parameters": SCHEMA}}]
    (call,) = chat(client, tools=tools, tool_choice="required").choices[0].message.tool_calls
    assert call.function.name == "paint" and "red" in json.loads(call.function.arguments)


def test_concurrent_requests_all_get_their_own_answers(client, stock):
    things = ("cat", "river", "violin", "comet", "verb", "bridge")
    asks = [[{"role": "user", "content": f"What is a {thing}?"}] for thing in things]
    expected = [stock(ask, temperature=0, max_tokens=12) for ask in asks]

    def text(number):
        if number % 2:
            return chat(client, asks[number]).choices[0].message.content
        chunks = chat(client, asks[number], stream=True)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(text, range(6))) == expected
    assert len(set(expected)) > 1


def test_a_short_request_ends_while_a_long_answer_goes_on(client):
    with client.completions.create(**ENDLESS, stream=True) as endless:
        next(endless)
        short = client.completions.create(**ENDLESS | {"max_tokens": 3})
        assert short.usage.completion_tokens == 3
        assert client.get(str(client.base_url.join("/health")), cast_to=object)["requests"] == 1


def test_several_choices_are_written_together(client):
    chunks = client.completions.create(**ENDLESS | {"max_tokens": 24}, n=3, stream=True)
    order = [chunk.choices[0].index for chunk in chunks]
    assert set(order[: len(order) // 2]) == {0, 1, 2}


@pytest.mark.parametrize("during", ["a stream", "a whole answer", "the prompt"])
def test_a_client_that_leaves_stops_its_work(client, during):
    prompt = [5 + n % 400 for n in range(3900 if during == "the prompt" else 4)]
    if during == "a stream":
        with client.completions.create(**ENDLESS | {"prompt": prompt}, stream=True) as stream:
            next(stream)
    else:
        with pytest.raises(openai.APITimeoutError):
            client.completions.create(**ENDLESS | {"prompt": prompt}, timeout=0.5)
    for _ in range(100):  # left to run, it would take minutes
        if not health(client)["requests"]:
            break
        time.sleep(0.1)
    assert health(client) == {"status": "ok", "requests": 0}
    assert chat(client).usage.completion_tokens == 12


@pytest.mark.parametrize(
    "body, status, message",
    [
        (
            {"messages": [{"role": "user", "content": "word " * 5000}]},
            400,
            "context window of 4096",
        ),
        ({"messages": [{"role": "user", "content": "x" * 2**20}]}, 413, "over 1048576 bytes"),
        ({"tools": json.loads("[" * 99 + "]" * 99)}, 400, "nested over 64"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "a picture"),
        ({"draft_max": 65}, 400, "draft_max"),
        ({"temperature": -1}, 400, "temperature"),
        ({"n": 0}, 400, "n: "),
        ({"dry_multiplier": 0.8}, 400, "dry_multiplier would change"),
        ({"functions": [{"name": "f"}]}, 400, "functions would change"),
        ({"chat_template_kwargs": {"messages": []}}, 400, "can't set messages"),
        ({"grammar": 'root ::= "a"', "json_schema": {}}, 400, "only one"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, 400, "uniqueItems"),
        ({"logit_bias": {"99999": 1}}, 400, "unknown token"),
        ({"grammar": "root ::= root"}, 400, "grammar"),
        ({"response_format": {"type": "json_object", "schema": {"type": "x"}}}, 400, "schema"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("stream", [False, True])
def test_bad_requests_get_a_clear_refusal(client, body, status, message, stream):
    with pytest.raises(openai.APIStatusError, match=message) as refused:
        chat(client, stream=stream, extra_body=body)
    assert refused.value.status_code == status


def test_a_template_gets_a_tool_calls_arguments_as_an_object():
    call = {"id": "1", "function": {"name": "paint", "arguments": '{"red": true}'}}
    message = Message(role="assistant", content=None, tool_calls=[call]).for_template()
    assert message["tool_calls"][0]["function"]["arguments"] == {"red": True}
    assert Message(role="developer").for_template() == {"role": "system", "content": ""}


def test_the_key_is_required(client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="another").models.list()


def test_ctrl_c_stops_it_in_the_middle_of_an_answer(path):
    with serving("--target", path) as client:
        stream = client.completions.create(**ENDLESS, stream=True)
        assert next(stream).choices[0].text


def test_a_taken_port_is_refused_before_loading(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, error = command("serve", "--target", "none.gguf", "--port", taken.getsockname()[1])
    assert code == 2 and "--port" in error
