"""Each family's tool calls and thinking, with the chat templates that llama.cpp collects."""

import json
from functools import cache
from pathlib import Path

import jsonschema
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import distill
from distill.commands.opening import EngineConfig, open_engine
from distill.decode.constraint import Constraint
from distill.llamacpp import place
from distill.server.answering import Answering, Defaults
from distill.server.chat.turn import Deltas, Turns
from distill.server.requests import Chat
from distill.templates.template import Template
from tests import tiny, upstream

pytestmark = pytest.mark.skipif(not upstream.SOURCE, reason="`make test` fetches the templates")

# Each has what starts and ends the assistant's turn, if it writes calls as the model does.
TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": ("<|im_start|>assistant\n", "<|im_end|>"),
    "Qwen-Qwen3-0.6B": ("<|im_start|>assistant\n", "<|im_end|>"),
    "Qwen3-Coder": ("<|im_start|>assistant\n", "<|im_end|>"),
    "Qwen3.5-4B": ("<|im_start|>assistant\n<think>\n", "<|im_end|>"),
    "meta-llama-Llama-3.1-8B-Instruct": ("assistant<|end_header_id|>\n\n", "<|eot_id|>"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("[/INST]", "<|im_end|>"),
    "ibm-granite-granite-4.0": ("assistant<|end_of_role|>", "<|end_of_text|>"),
    "google-gemma-4-31B-it": ("<|turn>model\n", "<|tool_response>"),
    "openai-gpt-oss-120b": ("<|start|>assistant", "<|call|>"),
    "Mistral-Small-3.2-24B-Instruct-2506": None,
    "mistralai-Mistral-Nemo-Instruct-2407": None,
    "ibm-granite-granite-3.3-2B-Instruct": None,
    "HuggingFaceTB-SmolLM3-3B": None,
    "google-gemma-2-2b-it": None,
    "GLM-4.6": None,
}
SPECIAL = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "[TOOL_CALLS]", "[ARGS]", "[THINK]"),
    *("[/THINK]", "<|tool_call|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>"),
    *("<channel|>", "<|channel|>", "<|message|>", "<|start|>", "<|constrain|>", "<|python_tag|>"),
    *("<|end|>", "<|call|>", "<|return|>"),
]
PARAMETERS = {
    "count": {"type": "integer", "minimum": 1, "maximum": 5, "description": "How many."},
    "text": {"type": "string", "description": "What to say."},
    "unit": {"type": "string", "enum": ["km", "miles"], "description": "Of length."},
}
BOUNDED = {
    "code": {"type": "string", "pattern": "^[a-c]{2}$"},
    "count": PARAMETERS["count"],
    "place": {"type": "object", "properties": {"unit": PARAMETERS["unit"]}, "required": ["unit"]},
}
ASK = {"role": "user", "content": "Measure it."}


def tool(name, properties, required=("count",)):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {
        "type": "function",
        "function": {"name": name, "description": "x", "parameters": schema},
    }


TOOLS = [tool("get", PARAMETERS), tool("get_all", PARAMETERS)]


@pytest.fixture(scope="module", params=["special tokens", "plain text"])
def engine(request, tmp_path_factory):
    folder = tiny.make(
        tmp_path_factory.mktemp("marked"), vocab_size=576, max_position_embeddings=8192
    )
    if request.param == "special tokens":
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens(SPECIAL, special_tokens=True)
        tokenizer.save_pretrained(folder)
    distill.export_gguf(folder, path := folder / "model.gguf", quant="F32")
    return open_engine(path, "lookup", place("cpu", 1), None, EngineConfig(4096))


@cache
def template_of(engine, name):
    source = Path(upstream.SOURCE, "models/templates", f"{name}.jinja").read_text()
    return Template(engine.context.model, source=source)


@cache
def turn_of(engine, name, reasoning="deepseek", **fields):
    request = Chat(messages=[ASK], tools=TOOLS, **fields)
    return Turns(template_of(engine, name), reasoning).next_of(request)


def calling(*calls):
    listed = [
        {"id": f"call_{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed}


def streamed(turn, text, size=1):
    """Gives the thoughts, the content and the calls that a client would put together."""
    deltas = Deltas(turn)
    sent = [deltas.add(text[at : at + size], ended=False) for at in range(0, len(text), size)]
    sent.append(deltas.add("", ended=True))
    texts, calls = {"thoughts": "", "content": ""}, []
    for kind, piece in (part for parts in sent for part in parts):
        if kind == "call":
            calls.append([piece, ""])
        elif kind == "arguments":
            calls[-1][1] += piece
        else:
            texts[kind] += piece
    return *texts.values(), calls, deltas.finish_reason("stop")


def follows(engine, turn, text):
    model = engine.context.model
    return bool(Constraint(turn.grammar, model).mask(model.tokenize(text))[model.eos])


@pytest.mark.parametrize("name", [name for name, marks in TEMPLATES.items() if marks])
@given(
    text=st.text('ab "\\{}é,:', min_size=1, max_size=6).map("x{}x".format), size=st.integers(1, 9)
)
def test_calls_that_the_template_writes_are_allowed_and_read_back(engine, name, text, size):
    calls = [("get_all", {"count": 2, "text": text}), ("get", {"count": 5, "unit": "km"})]
    calls = calls[: 1 if "llama" in name or "oss" in name else 2]
    messages = [ASK, calling(*calls)]
    rendered = template_of(engine, name).render(messages, TOOLS, add_generation_prompt=False)
    opening, closing = TEMPLATES[name]
    written = rendered.rpartition(opening)[2].partition(closing)[0]
    turn = turn_of(engine, name)
    thoughts, content, found, reason = streamed(turn, written, size)
    assert (thoughts, content, reason) == ("", "", "tool_calls")
    assert [(called, json.loads(arguments)) for called, arguments in found] == calls
    assert follows(engine, turn, written)
    assert not follows(engine, turn, written.replace("2", "7"))
    assert streamed(turn, written[: written.index("count") + 3], size)[3] == "length"


SHOWN = [
    path.stem for path in sorted(Path(upstream.SOURCE or "", "models/templates").glob("*.jinja"))
]
HARD = {
    "path": {"type": "string", "minLength": 1},
    "limit": {"type": "integer"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "timeZone": {"$ref": "#/$defs/zone"},
    "deep": {"type": "boolean"},
    "steps": {"type": "array", "items": {"$ref": "#/$defs/step"}},
}
STEP = {"type": "object", "properties": {"do": {"type": "string"}, "at": {"type": "integer"}}}
READ = tool("read", {name: own | {"description": "x"} for name, own in HARD.items()}, ["path"])
READ["function"]["parameters"]["$defs"] = {"zone": {"enum": ["east", "west"]}, "step": STEP}
ARGUMENTS = {"timeZone": "west", "path": 'a/"b"\n.py', "steps": [{"at": 1, "do": "x"}]}
ARGUMENTS |= {"note": "it's 3 < 4", "deep": True, "limit": 20}
REFUSED = (
    *("Apriel-1.6", "ByteDance", "Cohere", "GigaChat3-", "IFM", "Kimi", "LFM2", "MiniMax-M3"),
    *("llama-cpp-deepseek", "meetkai-functionary-medium-v3.2", "muse", "openbmb", "thinking"),
    "upstage",
)
UNSHOWN = (
    *("HuggingFaceTB", "Qwen3-ASR", "deepseek-ai-DeepSeek-R1-Distill-Llama", "google-gemma-2"),
    *("llama-cpp-rwkv", "microsoft", "ibm-granite-granite-3.3"),
)


@pytest.mark.parametrize("name", SHOWN)
def test_every_templates_own_call_is_allowed_and_read_back_or_its_model_is_refused(engine, name):
    try:
        template = template_of(engine, name)
        template.render([ASK], [READ])
    except distill.DistillError:
        pytest.skip("it renders no chat")
    turns, request = Turns(template, "deepseek"), Chat(messages=[ASK], tools=[READ])
    if name.startswith(REFUSED):
        with pytest.raises(distill.DistillError, match=r"read the format in which .*model.gguf"):
            turns.next_of(request)
        return
    turn = turns.next_of(request)
    form, answer = turn.layout.calls, calling(("read", ARGUMENTS))
    answer["tool_calls"][0]["id"] = "abcdefghi"
    text = template.render([ASK, answer], [READ], add_generation_prompt=False)
    text = text.rpartition(ASK["content"])[2]
    assert ("west" in text) != name.startswith(UNSHOWN)
    text = text if "west" in text else form.write([("read", ARGUMENTS)])
    written = text[min(text.find(start) for start in form.starts if start in text) :]
    ends = range(len(written), written.rindex("20"), -1)
    whole = next((written[:end] for end in ends if follows(engine, turn, written[:end])), None)
    assert whole, written
    for size in (1, 7):
        _, content, ((called, arguments),), reason = streamed(turn, whole, size)
        assert (content, called, json.loads(arguments), reason) == (
            "",
            "read",
            ARGUMENTS,
            "tool_calls",
        )
    assert not follows(engine, turn, whole.replace("west", "north"))


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_random_model_makes_valid_calls_and_is_shown_their_results(engine, name):
    answering = Answering(template_of(engine, name), "m", 4096, Defaults(reasoning_format="none"))
    tools = [tool("get", BOUNDED, BOUNDED), tool("get_all", BOUNDED)]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    for seed in range(3):
        job = answering.chat(Chat(messages=[ASK], seed=seed, **options))
        for event in engine.events_of(engine.submit(next(job.requests))):
            list(job.reply.chunks(0, event))
        (choice,) = job.reply.whole()["choices"]
        (call,) = choice["message"]["tool_calls"]
        assert choice["finish_reason"] == "tool_calls" and choice["message"]["content"] is None
        (schema,) = (
            t["function"] for t in tools if t["function"]["name"] == call["function"]["name"]
        )
        jsonschema.validate(json.loads(call["function"]["arguments"]), schema["parameters"])
    asked = calling(
        ("get", '{"text": "first-argument"}'), ("get_all", '{"text": "second-argument"}')
    )
    results = [
        {"role": "tool", "tool_call_id": f"call_{n}", "content": f"result-{n}"} for n in (0, 1)
    ]
    turn = answering.turns.next_of(Chat(messages=[ASK, asked, *results], tools=TOOLS))
    prompt = engine.context.model.text(turn.prompt)
    for part in ("What to say.", "first-argument", "second-argument", "result-0", "result-1"):
        assert part in prompt


THINKING = {
    "Qwen-Qwen3-0.6B": "<think>\nLet me see.\n</think>\n\n",
    "Qwen3.5-4B": "Let me see.\n</think>\n\n",
    "HuggingFaceTB-SmolLM3-3B": "<think>\nLet me see.\n</think>\n",
    "mistralai-Ministral-3-14B-Reasoning-2512": "[THINK]Let me see.[/THINK]",
    "google-gemma-4-31B-it": "<|channel>thought\nLet me see.\n<channel|>",
    "openai-gpt-oss-120b": "<|channel|>analysis<|message|>Let me see.<|end|><|start|>assistant"
    "<|channel|>final<|message|>",
}


@pytest.mark.parametrize("name", THINKING)
def test_thinking_is_split_off_if_asked_and_a_schema_applies_after_it(engine, name):
    def turn(style, **fields):
        request = Chat(messages=[ASK], enable_thinking=True, reasoning_format=style, **fields)
        return Turns(template_of(engine, name), "none").next_of(request)

    text = THINKING[name] + "true"
    assert streamed(turn("deepseek"), text)[:2] == ("Let me see.", "true")
    assert streamed(turn(None), text)[:2] == ("", text)
    thoughts, content, *_ = streamed(turn("deepseek-legacy"), text)
    assert thoughts == "Let me see." and thoughts in content
    held = turn("deepseek", json_schema={"type": "boolean"})
    assert follows(engine, held, text) and not follows(engine, held, THINKING[name] + "maybe")
    assert streamed(held, text)[:2] == ("Let me see.", "true")
    assert not follows(engine, turn("none", json_schema={"type": "boolean"}), text)


@pytest.mark.parametrize("name", ["Qwen-Qwen2.5-7B-Instruct", "meta-llama-Llama-3.1-8B-Instruct"])
@pytest.mark.parametrize("text", ["It is 3 < 4 <tool", '{"name": "Ada"}', "Yes. \n"])
def test_an_answer_without_a_call_is_all_content(engine, name, text):
    turn = turn_of(engine, name)
    assert streamed(turn, text) == ("", text, [], "stop") and follows(engine, turn, text)
    assert not follows(engine, turn_of(engine, name, tool_choice="required"), text)


def test_text_may_come_before_a_call(engine):
    text = 'One moment.\n<tool_call>\n{"name": "get", "arguments": {"count": 1}}\n</tool_call>'
    turn = turn_of(engine, "Qwen-Qwen2.5-7B-Instruct")
    assert streamed(turn, text) == ("", "One moment.", [["get", '{"count": 1}']], "tool_calls")
    assert follows(engine, turn, text)


@pytest.mark.parametrize("marker", ["<|tool_call|>", "<tool_call>"])
def test_granite_3_may_spell_its_marker_in_either_way(engine, marker):
    text = "Yes. " + marker + '[{"name": "get", "arguments": {"count": 1}}]'
    turn = turn_of(engine, "ibm-granite-granite-3.3-2B-Instruct")
    assert streamed(turn, text) == ("", "Yes.", [["get", '{"count": 1}']], "tool_calls")
    assert follows(engine, turn, text) and not follows(engine, turn, text.replace("1", "7"))


def test_options_reach_the_template(engine):
    def prompt(name, **fields):
        turn = Turns(template_of(engine, name), "none").next_of(Chat(messages=[ASK], **fields))
        return engine.context.model.text(turn.prompt)

    assert "Reasoning: high" in prompt("openai-gpt-oss-120b", reasoning_effort="high")
    for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert (
            prompt("Qwen-Qwen3-0.6B", **off)
            == prompt("Qwen-Qwen3-0.6B") + "<think>\n\n</think>\n\n"
        )


def test_a_grammars_answer_is_content_though_the_template_opens_the_thinking(engine):
    request = Chat(messages=[ASK], enable_thinking=True, grammar='root ::= "yes"')
    turn = Turns(template_of(engine, "Qwen3.5-4B"), "deepseek").next_of(request)
    assert streamed(turn, "yes")[:2] == ("", "yes")


def with_tool(engine, name, parameters, **fields):
    function = {"name": "f", "description": "x", "parameters": parameters} | fields
    request = Chat(messages=[ASK], tools=[{"function": function}], enable_thinking=True)
    return Turns(template_of(engine, name), "deepseek").next_of(request)


def in_xml(**arguments):
    listed = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function=f>\n{listed}</function>\n</tool_call>"


@given(st.permutations(["a", "b", "c", "d"]), st.integers(0, 4), st.booleans())
def test_arguments_come_in_any_order_each_once_and_with_the_required(engine, names, count, twice):
    schema = {"properties": {name: {"type": "integer"} for name in "abcd"}, "required": ["c"]}
    turn = with_tool(engine, "Qwen-Qwen2.5-7B-Instruct", schema)
    given = names[:count] + names[:count][:twice]
    arguments = ", ".join(f'"{name}": 1' for name in given)
    text = f'<tool_call>\n{{"name": "f", "arguments": {{{arguments}}}}}\n</tool_call>'
    assert follows(engine, turn, text) == ("c" in given and not twice)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": ["string", "null"]}, "a b", "a b"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"type": "string"}, "null", "null"),
        ({"type": "string", "format": "uri-reference"}, "../a", "../a"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "12", 12),
        ({"type": "string", "pattern": "^(?!x)[a-z/]+$"}, "a/b", "a/b"),
        ({"type": "array", "uniqueItems": True, "items": {"type": "integer"}}, "[1, 2]", [1, 2]),
        ({"$ref": "#/properties/other"}, "True", True),
        ({"type": "object", "propertyNames": {"pattern": "a"}}, '{"a": 1}', {"a": 1}),
    ],
)
def test_an_ordinary_schema_is_taken_and_written_as_the_model_writes(
    engine, schema, written, value
):
    properties = {"x": schema, "other": {"type": "boolean"}}
    turn = with_tool(
        engine, "Qwen3-Coder", {"$id": "a", "type": "object", "properties": properties}
    )
    assert follows(engine, turn, in_xml(x=written))
    assert streamed(turn, in_xml(x=written))[2] == [["f", json.dumps({"x": value})]]


def test_only_a_strict_schema_is_refused_and_any_other_is_enforced_in_part(engine):
    unique = {"type": "array", "uniqueItems": True, "items": {"type": "integer"}}
    schema = {"properties": {"x": unique, "y": {"type": "string", "maxLength": 2}}}
    with pytest.raises(distill.DistillError, match="uniqueItems"):
        with_tool(engine, "Qwen3-Coder", schema, strict=True)
    turn = with_tool(engine, "Qwen3-Coder", schema)
    assert follows(engine, turn, in_xml(y="ab"))
    assert not any(follows(engine, turn, in_xml(**own)) for own in ({"x": '["a"]'}, {"y": "abc"}))


def test_a_tool_that_lists_no_properties_takes_any(engine):
    turn = with_tool(engine, "Qwen3-Coder", {"additionalProperties": {"type": "integer"}})
    assert follows(engine, turn, in_xml(b=1, a=2)) and not follows(engine, turn, in_xml(b="x"))
    assert streamed(turn, in_xml(b=1, a=2))[2] == [["f", '{"b": 1, "a": 2}']]


def test_a_call_may_end_the_thinking(engine):
    turn = with_tool(engine, "Qwen3.5-4B", {"properties": {"x": {"type": "integer"}}})
    text = "Let me see.\n" + in_xml(x=1)
    assert follows(engine, turn, text)
    assert streamed(turn, text) == ("Let me see.", "", [["f", '{"x": 1}']], "tool_calls")


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>analysis to=functions.f <|constrain|>json",
        "<|channel|>commentary to=functions.f<|constrain|>json",
        " to=functions.f<|channel|>analysis",
    ],
)
def test_gpt_oss_has_several_headers(engine, header):
    turn = with_tool(engine, "openai-gpt-oss-120b", {"properties": {}})
    assert follows(engine, turn, text := header + "<|message|>{}")
    assert streamed(turn, text) == ("", "", [["f", "{}"]], "tool_calls")
    final = "<|channel|>final <|constrain|>json<|message|>[1]"
    assert follows(engine, turn, final) and streamed(turn, final)[1] == "[1]"


def test_gpt_oss_takes_an_enum_of_numbers_with_a_default(engine):
    schema = {"properties": {"x": {"type": "integer", "enum": [1, 2], "default": 2}}}
    turn = with_tool(engine, "openai-gpt-oss-120b", schema)
    assert "default: 2" in engine.context.model.text(turn.prompt)


def test_a_models_own_tags_for_thinking_are_found(engine):
    turn = Turns(template_of(engine, "ByteDance-Seed-OSS"), "deepseek").next_of(
        Chat(messages=[ASK])
    )
    assert streamed(turn, "<seed:think>Hm.</seed:think>Yes.")[:2] == ("Hm.", "Yes.")
