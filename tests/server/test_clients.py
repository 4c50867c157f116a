"""What applications rely on, through the real `openai` client.

Where `$LLAMA_SERVER` names one, stock llama-server gets the same requests, and must pass too.
"""

import json
import os
import re
from types import SimpleNamespace
from urllib.request import ProxyHandler, Request, build_opener

import jsonschema
import openai
import pytest

import distill
from benchmarks import servers
from distill.formats.gguf_file import GGUFFile
from distill.server import app
from distill.util.errors import BadValue, DistillError
from tests import tiny
from tests.server.serving import KEY, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

LLAMA_SERVER = os.environ.get("LLAMA_SERVER")
ORIGIN = "http://localhost:3000"
ASK = [{"role": "user", "content": "Describe the sea."}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Oslo"]}}, "required": ["city"]}
UNIT = {"type": "object", "properties": {"celsius": {"type": "boolean"}}, "required": ["celsius"]}
FUNCTIONS = [{"name": "weather", "parameters": CITY}, {"name": "convert", "parameters": UNIT}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


@pytest.fixture(scope="module")
def ours(steady_target):
    flags = ["--draft", "lookup", "--context", 1024, "--cors-origins", ORIGIN, "--api-key", KEY]
    with serving("--target", steady_target, *flags) as client:
        yield client


@pytest.fixture(scope="module")
def peer(steady_target):
    if not LLAMA_SERVER:
        pytest.skip("$LLAMA_SERVER names no llama-server")
    with servers.serving([LLAMA_SERVER, "-m", steady_target, "-c", 1024, "-np", 2, "-kvu"]) as url:
        yield openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)


@pytest.fixture(params=["ours", "peer"])
def either(request):
    return request.getfixturevalue(request.param)


def chat(client, messages=ASK, **options):
    options = {"temperature": 0, "max_tokens": 8} | options
    return client.chat.completions.create(model="m", messages=messages, **options)


def post(client, route, **body):
    return client.post(str(client.base_url.join(route)), cast_to=object, body=body)


def test_both_servers_give_the_same_answers(ours, peer):
    counting = [
        {"role": "user", "content": "Count."},
        {"role": "assistant", "content": "One, two,"},
    ]

    def answers(client):
        texts = [chat(client, messages).choices[0].message.content for messages in (ASK, counting)]
        tokens = post(client, "/tokenize", content="Née <|im_end|>🦊", with_pieces=True)["tokens"]
        return texts, tokens, post(client, "/detokenize", tokens=[token["id"] for token in tokens])

    assert answers(ours) == answers(peer)


def test_a_last_turn_of_the_assistant_is_continued(either):
    turns = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1, 2, 3,"}]
    assert chat(either, turns).choices[0].message.content.startswith("1, 2, 3, 4, 5")
    chunks = chat(either, turns, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks).startswith(" 4, 5")


def test_a_schema_goes_on_from_a_last_turn(ours):
    begun = [*ASK, {"role": "assistant", "content": '{"city": "O'}]
    (choice,) = chat(ours, begun, extra_body={"json_schema": CITY}).choices
    assert json.loads(choice.message.content) == {"city": "Oslo"}


def test_a_schema_is_met(either):
    schema = {"properties": {"age": {"type": "integer", "minimum": 1, "maximum": 5}}}
    schema |= {"type": "object", "required": ["age"]}
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    (choice,) = chat(either, response_format=form, max_tokens=60).choices
    jsonschema.validate(json.loads(choice.message.content), schema)


def test_several_choices(either):
    whole = chat(either, n=2, temperature=1.5, seed=1)
    assert [choice.index for choice in whole.choices] == [0, 1]
    assert whole.choices[0].message.content != whole.choices[1].message.content
    assert {chunk.choices[0].index for chunk in chat(either, n=2, stream=True)} == {0, 1}


def test_a_full_context_has_llama_servers_error(either):
    with pytest.raises(openai.BadRequestError, match="exceeds the available context") as refused:
        chat(either, [{"role": "user", "content": "word " * 1100}])
    error = refused.value.body
    assert (
        error["type"] == "exceed_context_size_error" and error["n_prompt_tokens"] > error["n_ctx"]
    )


def test_responses_are_chats_whole_or_streamed(either):
    options = {"model": "m", "input": ASK[0]["content"], "temperature": 0, "max_output_tokens": 8}
    whole = either.responses.create(**options)
    events = list(either.responses.create(**options, stream=True))
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert whole.output_text == "".join(deltas) == chat(either).choices[0].message.content
    assert whole.usage.output_tokens == 8 and events[0].type == "response.created"


@pytest.mark.parametrize("stream", [False, True])
def test_an_agent_calls_two_tools_and_ends(ours, stream):
    messages = [{"role": "user", "content": "How warm is Oslo?"}]
    for choice in ("required", {"type": "function", "function": {"name": "convert"}}, "none"):
        options = {"tools": TOOLS, "tool_choice": choice, "temperature": 0, "max_tokens": 60}
        options |= {"model": "m", "messages": messages}
        if stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in ours.chat.completions.create(**options, stream=True):
                state.handle_chunk(chunk)
            (reply,) = state.current_completion_snapshot.choices
        else:
            (reply,) = ours.chat.completions.create(**options).choices
        messages.append(reply.message.model_dump(include={"role", "content", "tool_calls"}))
        for call in reply.message.tool_calls or ():
            (function,) = (f for f in FUNCTIONS if f["name"] == call.function.name)
            jsonschema.validate(json.loads(call.function.arguments), function["parameters"])
            assert len(call.id) == 9 and reply.finish_reason == "tool_calls"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "21"})
    roles = [message["role"] for message in messages]
    assert roles == ["user", *["assistant", "tool"] * 2, "assistant"] and messages[-1]["content"]


def test_a_call_that_is_cut_short_ends_with_length(ours):
    (choice,) = chat(ours, tools=TOOLS[:1], tool_choice="required", max_tokens=2).choices
    assert choice.finish_reason == "length"


def test_an_agent_can_use_responses(ours):
    tools = [{"type": "function"} | function for function in FUNCTIONS]
    options = {"model": "m", "tools": tools, "temperature": 0, "max_output_tokens": 40}
    with ours.responses.stream(input=ASK, tool_choice="required", **options) as stream:
        (call,) = stream.get_final_response().output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "21"}
    assert json.loads(call.arguments) and call.status == "completed"
    later = ours.responses.create(
        input=[*ASK, call.to_dict(), result], tool_choice="none", **options
    )
    assert later.output_text
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        ours.responses.create(input="Hi", model="m", previous_response_id=later.id)


def test_a_prompt_is_scored_without_an_answer(ours):
    def scored(prompt, most):
        options = {"echo": True, "logprobs": 1, "temperature": 0}
        return ours.completions.create(model="m", prompt=prompt, max_tokens=most, **options)

    tokens = post(ours, "/tokenize", content="The sea is")["tokens"]
    longer = scored("The sea is", 1).choices[0].logprobs.token_logprobs
    reply = scored([tokens, tokens], 0)
    assert reply.usage.completion_tokens == 0 and len(reply.choices) == 2
    for choice in reply.choices:
        assert choice.text == "The sea is"
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(longer[1:3], abs=0.01)


def test_a_special_token_can_be_a_stop_string(ours):
    options = {"model": "m", "prompt": "Hi", "max_tokens": 3, "logit_bias": {1: 100}}
    assert ours.completions.create(**options).choices[0].finish_reason == "length"
    (choice,) = ours.completions.create(**options, stop="<|im_start|>").choices
    assert (choice.text, choice.finish_reason) == ("", "stop")


def test_conversations_that_take_turns_keep_their_prefixes(ours):
    talks = [[{"role": "user", "content": f"Tell me of {x}. " * 20}] for x in ("tides", "owls")]
    for talk in talks:
        talk += [
            chat(ours, talk).choices[0].message.to_dict(),
            {"role": "user", "content": "Go on."},
        ]
    for talk in talks:
        usage = chat(ours, talk).usage
        assert usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens < 25


def test_only_the_named_origin_passes_a_preflight(ours):
    def allowed(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        request = Request(f"{ours.base_url}chat/completions", headers=headers, method="OPTIONS")
        return build_opener(ProxyHandler({})).open(request).headers["Access-Control-Allow-Origin"]

    assert allowed(ORIGIN) == ORIGIN
    with pytest.raises(OSError, match="400"):
        allowed("http://localhost:3001")


def test_the_files_defaults_and_a_users_template_count_and_the_log_has_no_text(gguf_of, tmp_path):
    path, lines = tiny.with_keys(gguf_of(), tmp_path / "m.gguf", {"general.sampling.top_k": 1}), []
    assert GGUFFile(path).get("general.sampling.top_k") == 1
    (template := tmp_path / "t.jinja").write_text("{{ messages[-1].content }}")
    with serving("--target", path, "--chat-template-file", template, log=lines) as client:
        sampled = chat(client, temperature=5).choices[0].message.content
        options = {"model": "m", "prompt": ASK[0]["content"], "max_tokens": 8, "temperature": 0}
        assert sampled == client.completions.create(**options).choices[0].text
        assert (
            sampled
            != chat(client, temperature=5, extra_body={"top_k": 0}).choices[0].message.content
        )
        with pytest.raises(openai.PermissionDeniedError) as refused:
            chat(client, extra_headers={"Origin": ORIGIN})
    assert "access-control-allow-origin" not in refused.value.response.headers
    assert re.findall(r" POST \S+ (\d+)", "".join(lines)) == ["200", "200", "200", "403"]
    assert "sea" not in "".join(lines)


@pytest.mark.parametrize("broken", ["{% for %}", "{{ messages | unknown }}", "{{ 1 // 0 }}"])
def test_a_users_template_stands_in_for_a_broken_one(gguf_of, tmp_path, broken):
    path = gguf_of(template=broken)
    with pytest.raises(DistillError, match=r"the chat template of .* failed"):
        distill.chat(path, prompt="Hello")
    (template := tmp_path / "t.jinja").write_text("{{ messages[-1].content }}")
    with serving("--target", path, "--chat-template-file", template) as client:
        options = {"model": "m", "prompt": ASK[0]["content"], "max_tokens": 8, "temperature": 0}
        written = client.completions.create(**options).choices[0].text
        assert chat(client).choices[0].message.content == written


@pytest.mark.parametrize(
    "error, status", [(BadValue("x"), 400), (DistillError("x"), 500), (ValueError("x"), 500)]
)
def test_only_a_fault_in_the_request_is_the_clients(error, status):
    body = app._explained(error, SimpleNamespace(state=SimpleNamespace()))
    assert body["error"]["code"] == status
