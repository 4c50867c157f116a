"""Schemas and GBNF, against `jsonschema` and Python's regular expressions."""

import json
import re
from itertools import islice

import jsonschema
import llama_cpp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distill
from benchmarks import schemas
from distill.decode.constraint import Constraint
from distill.decode.gbnf import gbnf_grammar
from distill.decode.grammars import MOST_RULES, json_grammar
from distill.llamacpp import Model

ASK = [{"role": "user", "content": "Hi"}]
ARITHMETIC = 'root ::= e\ne ::= t "+" e | t "-" e | t\nt ::= f "*" t | f\nf ::= [0-9]+ | "(" e ")"'
TREE = {"properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}, "type": "object"}


@pytest.fixture(scope="module")
def model(gguf_of):
    return Model(gguf_of(), vocab_only=True)


@pytest.fixture(scope="module")
def llama(gguf_of):
    return distill.Llama(gguf_of(), draft_model=gguf_of(seed=1), verbose=False)


def accepts(model, grammar, text):
    return bool(Constraint(grammar, model).mask(model.tokenize(text))[model.eos])


@pytest.mark.parametrize("draft_max", [None, 3])
def test_a_random_model_writes_valid_json(llama, draft_max):
    llama.draft_max = draft_max
    for _, schema in islice(schemas.requests(1), 20):
        form = {"type": "json_object", "schema": schema}
        (choice,) = llama.create_chat_completion(ASK, response_format=form, temperature=1)[
            "choices"
        ]
        assert schemas.judged(choice["message"]["content"], schema) == "valid"


def test_a_forced_tool_gets_valid_arguments(llama):
    schema = {"properties": {"n": {"type": "integer", "minimum": 3, "maximum": 4}}}
    schema |= {"type": "object", "required": ["n"]}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    chunks = llama.create_chat_completion(ASK, tools=[tool], tool_choice=tool, stream=True)
    calls = (call for c in chunks for call in c["choices"][0]["delta"]["tool_calls"] or ())
    jsonschema.validate(json.loads("".join(c["function"]["arguments"] for c in calls)), schema)


@pytest.mark.parametrize("draft", ["lookup", "a useless model"])
def test_forced_tokens_are_drafted(gguf_of, draft):
    llama = distill.Llama(gguf_of(), draft_model=gguf_of(seed=1) if " " in draft else draft)
    llama.draft_max = 7
    text = "Quick brown foxes jump over 12 lazy dogs."
    grammar = llama_cpp.LlamaGrammar.from_string(f'root ::= "{text}"')
    assert llama("Say", grammar=grammar, max_tokens=99)["choices"][0]["text"] == text
    assert llama.speculation.acceptance == 1 and llama.speculation.tokens_per_step > 4


def test_a_drafts_guesses_are_masked_too(gguf_of):
    twin = distill.Llama(gguf_of(), draft_model=gguf_of(), draft_max=3, verbose=False)
    grammar = llama_cpp.LlamaGrammar.from_string("root ::= [0-9]{60}")
    twin("Say", grammar=grammar, max_tokens=50, temperature=0)
    assert twin.speculation.acceptance > 0.9


@given(st.lists(st.text("(1+)", max_size=5), max_size=6))
def test_looking_ahead_leaves_no_trace(model, guesses):
    grammar = gbnf_grammar(ARITHMETIC)
    used, fresh = Constraint(grammar, model), Constraint(grammar, model)
    for token, guess in zip(model.tokenize("((1+1)+1)"), guesses, strict=False):
        used.mask(model.tokenize(guess))
        assert np.array_equal(used.mask(), fresh.mask())
        used.accept(token)
        fresh.accept(token)


@pytest.mark.parametrize(
    "gbnf, pattern",
    [
        ('root ::= word "b"\nword ::= [ab]+', "[ab]+b"),
        ('root ::= "a" "ba" | "ab" "b"', "aba|abb"),
        ('root ::= "\\u00e9ab" | "\\u0061" .', "éab|a."),
        ('root ::= word "b" | "\\n" root\nword ::= [ab]+', "\n*[ab]+b"),
        ('root ::= "a" root | "ab" "b" | "é" [^a]?', "a*(abb|é[^a]?)"),
        ('root ::= [a&&b]{1,3} | [é~~\\n-]{2,} "a"{0}', "[ab]{1,3}|[é\n]{2,}"),
    ],
)
@given(text=st.text("abé\n", max_size=4))
def test_gbnf_means_what_it_says(model, gbnf, pattern, text):
    for each in (text, "éab", "abb", "aba", "a\n"):
        assert accepts(model, gbnf_grammar(gbnf), each) == bool(re.fullmatch(pattern, each, re.S))


@pytest.mark.parametrize(
    "schema, good, bad",
    [
        ({"type": "string"}, '"a\\nb"', '"a\nb"'),
        ({"type": "integer", "maximum": 20}, "20", "36"),
        ({"type": "string", "maxLength": 5000}, '"a"', "a"),
        (TREE, '{"kids": [{"kids": [{}]}]}', '{"kids": [1]}'),
        (TREE, "{}", '{"other": 1}'),
        (TREE | {"additionalProperties": True}, '{"other": 1}', "[]"),
        ({"allOf": [TREE, {"properties": {"a": {}}, "required": ["a"]}]}, '{"a": 1}', "{}"),
    ],
)
def test_a_schema_lets_through_what_it_should(model, schema, good, bad):
    assert [accepts(model, json_grammar(schema), text) for text in (good, bad)] == [True, False]


@given(
    st.sampled_from([0, 4, 1900, 2000, 2023, 2024]),
    st.sampled_from([2, 4, 12]),
    st.integers(27, 31),
)
def test_a_date_is_one_that_python_takes(model, year, month, day):
    schema, text = {"type": "string", "format": "date"}, f'"{year:04}-{month:02}-{day}"'
    assert accepts(model, json_grammar(schema), text) == (schemas.judged(text, schema) == "valid")


@pytest.mark.parametrize(
    "keyword, value", [("uniqueItems", True), ("not", {}), ("format", "phone"), ("contains", {})]
)
def test_a_keyword_that_cannot_be_enforced_is_named(llama, keyword, value):
    form = {"type": "json_object", "schema": {"properties": {"a": {keyword: value}}}}
    with pytest.raises(ValueError, match=keyword):
        llama.create_chat_completion(ASK, response_format=form)


def test_a_grammar_made_from_a_schema_is_held_to_that_schema(llama):
    schema = json.dumps({"type": "integer", "minimum": 41, "maximum": 42})
    grammar = llama_cpp.LlamaGrammar.from_json_schema(schema)
    assert llama("Say", grammar=grammar, temperature=1)["choices"][0]["text"] in ("41", "42")


@pytest.mark.parametrize("count", [MOST_RULES - 2, 40_000])
def test_a_long_chain_of_rules_is_followed_or_refused(model, count):
    gbnf = "".join(f"r{n} ::= r{n + 1}\n" for n in range(count))
    gbnf += f'root ::= r0\nr{count} ::= "1" | "c" root'
    parts = {f"r{n}": {"anyOf": [{"$ref": f"#/$defs/r{n + 1}"}]} for n in range(count)}
    schema = {"$ref": "#/$defs/r0", "$defs": parts | {f"r{count}": {"const": 1}}}
    for make, source in ((gbnf_grammar, gbnf), (json_grammar, schema)):
        if count > MOST_RULES:
            with pytest.raises(ValueError, match="is the limit"):
                make(source)
        else:
            assert accepts(model, make(source), "1")
