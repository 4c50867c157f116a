"""Coding agents and editors, as real clients, on a model whose answers are known.

Codex runs only where `$CODEX` names it: `npm install @openai/codex`.
"""

import json
import os
import subprocess
from urllib.request import ProxyHandler, Request, build_opener

import agents
import openai
import pytest
from openai.types.responses import Response

from benchmarks import servers
from tests.scripted import scripted
from tests.server.serving import KEY, serving
from tests.server.test_clients import LLAMA_SERVER, post

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content }}{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n"
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if messages[-1].role == 'tool' %}<|done|>{% elif 'patch it' in messages[-1].content %}"
    "<|patch|>{% elif 'look' in messages[-1].content %}<|look|>"
    "{% elif 'run it' in messages[-1].content %}<|run|>{% endif %}{% endif %}"
)
CALLS = {
    "<|run|>": ("exec_command", {"cmd": "echo seven$((3+4))"}),
    "<|patch|>": ("apply_patch", {"input": "*** Begin\n"}),
    "<|look|>": ("mcp__files__find", {}),
}
WRITTEN = {
    mark: f" <tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    for mark, (name, arguments) in CALLS.items()
}
MARKS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
LINES = ["one();", "\n    two();", "\n  }", "\nthree"]
STORY = [f" word{n}." for n in range(24)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    scripts = [mark + text for mark, text in WRITTEN.items()]
    scripts += ["<|done|>It ran.", MARKS[2] + "".join(LINES), "".join(STORY)]
    plain = [*WRITTEN.values(), "It ran.", *LINES, *STORY]
    folder = tmp_path_factory.mktemp("agent")
    special = [*CALLS, "<|done|>", *MARKS]
    return scripted(folder, *scripts, special=special, plain=plain, template=TEMPLATE)


@pytest.fixture(scope="module")
def client(model):
    flags = "--context", 65536, "--alias", "team/coder", "--parallel", 1
    with serving("--target", model, *flags) as client:
        yield client


def fetched(client, route, body=None):
    data = body and json.dumps(body).encode()
    request = Request(str(client.base_url.join(route)), data, {"Content-Type": "application/json"})
    return build_opener(ProxyHandler({})).open(request)


@pytest.mark.parametrize("protocol", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_the_agents_sdk_runs_a_loop_to_its_end(client, protocol):
    commands = []

    @agents.function_tool
    def exec_command(cmd: str) -> str:
        """Runs a command."""
        commands.append(cmd)
        return "seven7"

    agents.set_tracing_disabled(True)
    own = getattr(agents, protocol)("m", openai.AsyncOpenAI(base_url=client.base_url, api_key=KEY))
    settings = agents.ModelSettings(verbosity="low", temperature=0)
    agent = agents.Agent(
        "a", instructions="Help.", model=own, tools=[exec_command], model_settings=settings
    )
    assert agents.Runner.run_sync(agent, "Please run it.").final_output == "It ran."
    assert commands == [CALLS["<|run|>"][1]["cmd"]]


@pytest.mark.skipif(not os.environ.get("CODEX"), reason="$CODEX names no Codex CLI")
def test_codex_runs_a_command_and_ends(client, tmp_path):
    (tmp_path / "config.toml").write_text(
        'model = "m"\nmodel_provider = "local"\ncheck_for_update_on_startup = false\n'
        "[analytics]\nenabled = false\n[feedback]\nenabled = false\n"
        "[features]\nplugins = false\napps = false\n"
        f'[model_providers.local]\nname = "local"\nbase_url = "{client.base_url}"\n'
    )
    command = [os.environ["CODEX"], "exec", "--skip-git-repo-check", "--json", "Please run it."]
    environment = os.environ | {"CODEX_HOME": str(tmp_path)}
    done = subprocess.run(
        command,
        cwd=tmp_path,
        env=environment,
        input="",
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert not done.returncode, done.stdout + done.stderr
    assert "seven7" in done.stdout and "It ran." in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("stream", [False, True])
def test_custom_tools_and_namespaces_are_called_and_hosted_ones_skipped(client, stream):
    find = {"type": "function", "name": "find", "parameters": {"properties": {}}}
    tools = [
        {"type": "web_search"},
        {"type": "custom", "name": "apply_patch", "format": {"type": "text"}},
        {"type": "namespace", "name": "mcp__files", "description": "x", "tools": [find]},
    ]

    def respond(items):
        options = {"model": "m", "input": items, "tools": tools, "temperature": 0}
        if not stream:
            return client.responses.create(**options)
        with client.responses.stream(**options) as events:
            return events.get_final_response()

    (patch,), (look,) = (respond(text).output for text in ("Now patch it.", "Have a look."))
    assert (patch.type, patch.name, patch.input) == (
        "custom_tool_call",
        "apply_patch",
        "*** Begin\n",
    )
    assert (look.type, look.namespace, look.name) == ("function_call", "mcp__files", "find")
    result = {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "ok"}
    later = respond([{"role": "user", "content": "Now patch it."}, patch.to_dict(), result])
    assert later.output_text == "It ran."
    if not stream:
        Response.model_validate(later.to_dict() | {"tools": []})


def test_a_picture_is_refused_in_plain_words(client):
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    for ask in (
        lambda: client.chat.completions.create(model="m", messages=picture),
        lambda: client.responses.create(model="m", input=picture),
    ):
        with pytest.raises(
            openai.BadRequestError, match="reads only text, and the request has a picture"
        ):
            ask()


def test_a_suffix_and_an_editors_request_fill_in_the_middle(client, model):
    reply = client.completions.create(model="m", prompt="a", suffix="b", temperature=0)
    assert reply.choices[0].text == "".join(LINES)
    asked = {"input_prefix": "f() {\n", "input_suffix": "\n", "prompt": "    ", "n_predict": 9}
    asked |= {"input_extra": [{"filename": "g.c", "text": "g();"}], "n_indent": 4, "top_k": 1}
    asked |= {"samplers": ["top_k", "top_p", "infill"], "t_max_predict_ms": 5000}
    asked["response_fields"] = [
        "content",
        "timings/prompt_per_token_ms",
        "tokens_evaluated",
        "truncated",
    ]
    ours = post(client, "/infill", **asked)
    assert (
        ours.keys() == set(asked["response_fields"]) and ours["content"] == "one();\n    two();\n  "
    )
    assert post(client, "/infill", **asked | {"n_predict": 0, "samplers": []})["content"] == ""
    if LLAMA_SERVER:
        with servers.serving([LLAMA_SERVER, "-m", model, "-c", 512, "-b", 256]) as url:
            theirs = post(openai.OpenAI(base_url=url, api_key=KEY), "/infill", **asked)
        assert [ours[key] for key in ("content", "tokens_evaluated")] == [
            theirs[key] for key in ("content", "tokens_evaluated")
        ]


@pytest.mark.parametrize("length", [4, "auto"])
def test_a_prediction_is_drafted_and_found_again_after_an_edit(client, length):
    def ask(predicted):
        fields = {"prediction": {"type": "content", "content": "".join(predicted)}}
        options = {"model": "m", "prompt": STORY[0], "max_tokens": 40, "temperature": 0}
        reply = client.completions.create(**options, extra_body=fields | {"draft_max": length})
        assert reply.choices[0].text == "".join(STORY[1:])
        details = reply.usage.completion_tokens_details
        assert details.accepted_prediction_tokens == reply.timings["draft_n_accepted"]
        return details.accepted_prediction_tokens, details.rejected_prediction_tokens

    accepted, rejected = ask([*STORY[1:8], "It ran.", *STORY[9:]])
    if length == 4:  # Otherwise they depend on what rows cost here.
        assert accepted > 11 and 0 < rejected < 5
    assert ask(LINES)[0] == 0


def test_an_operator_sees_the_name_and_the_counts(client):
    def metrics():
        lines = fetched(client, "/metrics").read().decode().splitlines()
        return {line.split()[0]: float(line.split()[1]) for line in lines if line[0] != "#"}

    assert client.models.retrieve("team/coder").id == "team/coder"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    before = metrics()
    fields = {"prediction": {"content": "".join(STORY[1:])}, "draft_max": 3}
    reply = client.completions.create(model="m", prompt=STORY[0], temperature=0, extra_body=fields)
    added = {name.split(":")[1]: value - before[name] for name, value in metrics().items()}
    assert reply.model == "team/coder" and added["tokens_predicted_total"] == 16
    assert added["spec_decode_num_accepted_tokens_total"] == reply.timings["draft_n_accepted"] > 8


def test_a_stream_that_waits_has_its_headers_and_heartbeats(client):
    """The only slot is taken until the second request has had its heartbeat."""
    endless = {"prompt": "a", "max_tokens": 60_000, "ignore_eos": True, "stream": True}
    with fetched(client, "completions", endless) as first:
        first.readline()
        second = fetched(client, "responses", {"input": "Hi", "stream": True})
        events = (line.split()[1] for line in second if line.startswith(b"event:"))
        seen = [next(events) for _ in range(3)]
    assert seen == [b"response.created", b"response.in_progress", b"response.in_progress"]
    assert list(events)[-1] == b"response.completed"
