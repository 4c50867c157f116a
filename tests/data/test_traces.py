"""An agent's trace, in any protocol, reaches the model as the server would render its request."""

import json
from pathlib import Path

import datasets
import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import distill
from distill.data.prompts import read_prompts
from distill.data.split import Data
from distill.formats.recording import Exchange, Recording
from distill.formats.rundir import run_text
from distill.formats.samples import ROW
from distill.llamacpp import Model
from distill.server.chat.turn import Turns
from distill.server.requests import Chat
from distill.server.responses import Responses
from distill.templates.template import Template
from distill.util.files import digest
from tests import upstream
from tests.data.test_prompts import as_lines, as_table

needs_source = pytest.mark.skipif(not upstream.SOURCE, reason="`make test` fetches the templates")
MODELS = Path(upstream.SOURCE or "", "models")
TEMPLATES = [
    *("Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "google-gemma-4-31B-it"),
    *("meta-llama-Llama-3.1-8B-Instruct", "Mistral-Small-3.2-24B-Instruct-2506", "GLM-4.6"),
    *("openai-gpt-oss-120b", "HuggingFaceTB-SmolLM3-3B", "google-gemma-2-2b-it"),
]


def function(name, parameter):
    properties = {parameter: {"type": "string", "description": f"Which {parameter}"}}
    schema = {"type": "object", "properties": properties}
    return {"name": name, "description": f"Finds {name}", "parameters": schema}


FUNCTIONS = [function("tides", "port"), function("wind", "bay")]
TOOLS = [{"type": "function", "function": f} for f in FUNCTIONS]
SYSTEM, QUESTION, ANSWER = "You pilot ships.", "Can we sail?", "Sail at two."
STEPS = [("tides", {"port": "Tromsø"}, "High at 14:05"), ("wind", {"bay": "Skye"}, "Force 3")]


def openai(steps):
    turns = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    for n, (name, arguments, result) in enumerate(steps):
        called = {"name": name, "arguments": json.dumps(arguments)}
        call = {"id": f"call_{n}", "type": "function", "function": called}
        turns.append({"role": "assistant", "content": None, "tool_calls": [call]})
        turns.append({"role": "tool", "tool_call_id": f"call_{n}", "content": result})
    return {"messages": turns, "tools": TOOLS}


def answered(steps):
    row = openai(steps)
    return row | {"messages": [*row["messages"], {"role": "assistant", "content": ANSWER}]}


def legacy(steps):
    turns = openai([])["messages"]
    for name, arguments, result in steps:
        call = {"name": name, "arguments": json.dumps(arguments)}
        turns.append({"role": "assistant", "content": None, "function_call": call})
        turns.append({"role": "function", "name": name, "content": result})
    return {"messages": turns, "functions": FUNCTIONS}


def sharegpt(steps):
    turns = [("human", QUESTION)]
    for name, arguments, result in steps:
        turns.append(("function_call", json.dumps({"name": name, "arguments": arguments})))
        turns.append(("observation", result))
    listed = [{"from": role, "value": text} for role, text in [*turns, ("gpt", ANSWER)]]
    return {"conversations": listed, "system": SYSTEM, "tools": json.dumps(FUNCTIONS)}


def anthropic(steps):
    turns = [{"role": "user", "content": [{"type": "text", "text": QUESTION}]}]
    for n, (name, arguments, result) in enumerate(steps):
        use = {"type": "tool_use", "id": f"call_{n}", "name": name, "input": arguments}
        content = [{"type": "text", "text": result}]
        back = {"type": "tool_result", "tool_use_id": f"call_{n}", "content": content}
        turns += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [back]}]
    tools = [
        {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
        for f in FUNCTIONS
    ]
    tools.append({"type": "web_search_20250305", "name": "web_search"})
    return {"custom_id": "a", "params": {"system": SYSTEM, "messages": turns, "tools": tools}}


def responses(steps):
    items = [{"role": "user", "content": [{"type": "input_text", "text": QUESTION}]}]
    for n, (name, arguments, result) in enumerate(steps):
        call = {"call_id": f"call_{n}", "name": name, "arguments": json.dumps(arguments)}
        items.append({"type": "function_call"} | call)
        items.append({"type": "function_call_output", "call_id": f"call_{n}", "output": result})
    tools = [{"type": "function"} | f for f in FUNCTIONS]
    body = {"instructions": SYSTEM, "input": items, "tools": tools}
    return {"url": "/v1/responses", "body": body | {"text": {"format": {"type": "text"}}}}


def batch(steps):
    return {"custom_id": "a", "url": "/v1/chat/completions", "body": openai(steps)}


SHAPES = [openai, answered, legacy, sharegpt, anthropic, responses, batch]


@pytest.fixture(scope="module")
def words(gguf_of):
    return Model(gguf_of(), vocab_only=True)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "a.jsonl"

    def prompts(*rows):
        path.write_text(as_lines(rows))
        return read_prompts(path)

    return prompts


def template_of(words, name):
    return Template(words, source=(MODELS / f"templates/{name}.jinja").read_text())


def served(template, request):
    return Turns(template, "none").next_of(request).prompt


@needs_source
@pytest.mark.parametrize("name", TEMPLATES)
def test_every_protocol_gives_the_servers_tokens(words, read, name):
    template = template_of(words, name)
    wanted = served(template, Chat(**openai(STEPS)))
    for part in (SYSTEM, QUESTION, "Which bay", "Skye", "High at 14:05", "Force 3"):
        assert part in words.text(wanted)
    assert served(template, Responses(**responses(STEPS)["body"]).as_chat()) == wanted
    for shape in SHAPES:
        (prompt,) = read(shape(STEPS))
        assert prompt.tokens(template) == wanted, shape.__name__


@needs_source
def test_a_trace_is_rendered_as_transformers_renders_it(words, read, folder_of):
    template = template_of(words, "Qwen-Qwen2.5-7B-Instruct")
    turns = openai(STEPS)["messages"]
    for turn, (_, arguments, _) in zip(turns[2::2], STEPS, strict=True):
        turn["tool_calls"][0]["function"]["arguments"] = arguments
    theirs = transformers.AutoTokenizer.from_pretrained(folder_of()).apply_chat_template(
        turns, TOOLS, chat_template=template.source, add_generation_prompt=True
    )
    assert read(sharegpt(STEPS))[0].tokens(template) == theirs["input_ids"]


TEXT = st.text('ab "\\{[é\n', max_size=6)
STEP = st.tuples(st.sampled_from(["tides", "wind"]), st.dictionaries(TEXT, TEXT, max_size=2), TEXT)


@given(steps=st.lists(STEP, max_size=3), shape=st.sampled_from(SHAPES))
def test_any_trace_gives_the_servers_tokens(words, read, steps, shape):
    template = Template(words)
    assert read(shape(steps))[0].tokens(template) == served(template, Chat(**openai(steps)))


@needs_source
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("openai-gpt-oss-120b", {"reasoning_effort": "high"}),
        ("Qwen-Qwen3-0.6B", {"chat_template_kwargs": {"enable_thinking": False}}),
        ("Qwen-Qwen3-0.6B", {"tool_choice": "none"}),
    ],
)
def test_what_a_request_says_to_its_template_is_kept(words, read, name, fields):
    template = template_of(words, name)
    request = openai(STEPS) | fields
    tokens = read({"body": request})[0].tokens(template)
    assert tokens == served(template, Chat(**request)) != served(template, Chat(**openai(STEPS)))


@pytest.mark.parametrize("role", ["system", "developer"])
def test_instructions_may_come_first_and_last(words, read, role):
    request = openai(STEPS)
    request["messages"][0]["role"] = role
    request["messages"].append({"role": role, "content": "Now answer."})
    assert read(request)[0].tokens(Template(words)) == served(Template(words), Chat(**request))


def test_blocks_keep_their_thoughts_their_order_and_their_ids(read):
    uses = [{"type": "tool_use", "id": n, "name": "wind", "input": {"bay": n}} for n in "ab"]
    results = [{"type": "tool_result", "tool_use_id": n, "content": n.upper()} for n in "ba"]
    first = [{"type": "thinking", "thinking": "Two bays."}, {"type": "text", "text": "Looking."}]
    turns = [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": first + uses},
        {"role": "user", "content": [*results, {"type": "text", "text": "Hurry."}]},
    ]
    calls = [
        {"id": n, "type": "function", "function": {"name": "wind", "arguments": {"bay": n}}}
        for n in "ab"
    ]
    said = {"content": "Looking.", "reasoning_content": "Two bays.", "tool_calls": calls}
    assert read({"messages": turns})[0].messages[1:] == [
        {"role": "assistant"} | said,
        {"role": "tool", "tool_call_id": "b", "content": "B"},
        {"role": "tool", "tool_call_id": "a", "content": "A"},
        {"role": "user", "content": "Hurry."},
    ]


def test_a_result_that_is_json_is_shown_as_json(read):
    assert read(openai([("wind", {}, {"force": 3})]))[0].messages[-1]["content"] == '{"force": 3}'


def test_a_trace_that_is_already_text_is_not_wrapped_again(read):
    turns = {
        "system": f"<tools>{json.dumps(TOOLS)}</tools>",
        "human": QUESTION,
        "gpt": '<tool_call>\n{"name": "wind", "arguments": {}}\n</tool_call>',
        "tool": "<tool_response>\nForce 3\n</tool_response>",
    }
    listed = [{"from": role, "value": text} for role, text in turns.items()]
    (prompt,) = read({"conversations": listed, "tools": json.dumps(TOOLS)})
    assert not prompt.tools and prompt.messages[-1] == {"role": "user", "content": turns["tool"]}


@pytest.mark.parametrize("shape", [answered, legacy, sharegpt])
def test_a_trace_survives_a_table(tmp_path, read, shape):
    rows = [shape(STEPS), shape(STEPS[:1])]
    (tmp_path / "json.csv").write_text(as_table(rows))
    (tmp_path / "pandas.csv").write_text(as_table(rows, cell=repr))
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    for name in ("json.csv", "pandas.csv", "a.parquet"):
        assert read_prompts(tmp_path / name) == read(*rows), name


def chat(*turns):
    return {
        "messages": [{"role": "user", "content": "a"}, *turns, {"role": "user", "content": "b"}]
    }


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat({"role": "narrator", "content": "c"}), "narrator"),
        (chat({"role": "assistant", "tool_calls": [{"id": "1"}]}), "function.name"),
        (chat({"role": "assistant", "content": [{"type": "tool-call"}]}), "tool-call"),
        (chat({"role": "assistant", "content": [{"toolUse": {}}]}), "toolUse"),
        (chat() | {"tools": '[{"name": '}, "tools are not valid JSON"),
        (chat() | {"chat_template_kwargs": {"messages": []}}, "can't set messages"),
        ({"model": "m", "input": "a", "previous_response_id": "r"}, "earlier turns"),
        ({"prompt": "a", "history": ["b"]}, "its history"),
    ],
)
def test_a_row_is_never_used_in_part(read, capsys, row, cause):
    with pytest.raises(distill.DistillError, match=f"line 1 can't be read whole.*{cause}"):
        read(row)
    assert len(read(row, chat())) == 1
    assert "Skipped 1 that can't be read whole" in capsys.readouterr().err


def test_a_fingerprint_sees_all_of_a_trace_and_a_plain_chats_is_as_runs_stored_it(tmp_path):
    def data_of(row):
        (path := tmp_path / "a.jsonl").write_text(as_lines([row]))
        data = Data([path])
        assert list(data.training) == read_prompts(path)
        return data

    plain = [{"role": "developer", "content": "\ud83d"}, {"role": "user", "content": QUESTION}]
    (path := tmp_path / "plain.jsonl").write_text(
        json.dumps({"messages": [turn | {"id": 7} for turn in plain], "tools": []})
    )
    assert Data([path]).fingerprint == digest([plain])
    rows = [
        *(openai(STEPS[:n]) for n in range(3)),
        *(openai(STEPS) | {"tools": tools} for tools in ([], TOOLS[:1], TOOLS[::-1])),
        *(openai([("tides", {"port": p}, result)]) for p in "ab" for result in "ab"),
        *({"prompt": "a", "history": history} for history in ([], [["b", "c"]], [["b", "d"]])),
    ]
    assert len({data_of(row).fingerprint for row in rows}) == len(rows)


def test_the_teacher_answers_the_servers_tokens(gguf_of, tmp_path, few_prompts):
    teacher = gguf_of(max_position_embeddings=2048)
    (data := tmp_path / "a.jsonl").write_text(as_lines([anthropic(STEPS)]))
    options = {"tokens": 300, "prompts": few_prompts, "until": "generate", "size": "60%"}
    distill.run(teacher, data=[data], out=tmp_path / "run", **options)
    wanted = served(Template(Model(teacher, vocab_only=True)), Chat(**openai(STEPS)))
    samples = run_text(tmp_path / "run").samples()
    assert wanted in [sample["token"][: len(wanted)].tolist() for sample in samples]


def test_a_recorded_trace_is_measured_on_with_its_tools(tmp_path):
    recording = Recording.start(tmp_path, "m", "a", "b")
    for n in range(40):
        turns = [{"role": "user", "content": f"Question {n}"}]
        recording.write(n, Exchange(turns, np.zeros(1), np.zeros(1, ROW), TOOLS))
    held_out = Data([tmp_path], held_out_rows=None).held_out
    assert held_out and all(prompt.tools == TOOLS for prompt in held_out)
