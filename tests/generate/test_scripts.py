"""The text follows from the seed and each script's number, and looks like real use."""

from random import Random

import numpy as np
import pytest

from distill.data.prompts import Prompt
from distill.export.tokenizer import tokenizer_of
from distill.formats.cache import Cache
from distill.formats.samples import TOP_K, Role
from distill.generate import generate, shards
from distill.generate.conversation import Conversation, Script, Write
from distill.generate.prompter import SelfPrompter
from distill.generate.scripts import Scripts
from distill.llamacpp import Model, place
from distill.models.weights import Weights
from distill.templates.template import Template
from distill.util.budget import Allowance
from tests import tiny

WITH_TOOLS = (
    '{# A call has a "name" and "arguments". #}'
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def turns(parts):
    return [part for part in parts if isinstance(part, Write) and part.role == Role.ANSWER]


def given(parts):
    return [token for part in parts if isinstance(part, list) for token in part]


def test_any_script_can_be_made_first(gguf_of):
    def scripts(seed):
        return Scripts(Template(Model(gguf_of())), [], seed, 512, 512)

    numbers = [0, 1, 7, 10**9]
    forwards, backwards = ([*map(scripts(0).__getitem__, own)] for own in (numbers, numbers[::-1]))
    assert forwards == backwards[::-1]
    assert all(scripts(1)[own.number].parts != own.parts for own in forwards)


def test_scripts_have_several_turns_code_and_long_contexts(pretrained):
    teacher = tokenizer_of(pretrained("smollm2-135m"))
    scripts = Scripts(Template(teacher), [], 0, 8192, 8192)
    made = [scripts[number].parts for number in range(1000, 5000)]
    texts = [teacher.text(given(parts)) for parts in made]
    assert len(set(texts)) > 0.9 * len(texts)
    assert np.mean([len(turns(parts)) > 1 for parts in made]) > 0.5
    assert min(turn.most for parts in made for turn in turns(parts)) >= 2048
    assert np.mean(["```" in text for text in texts]) > 0.05
    assert np.mean([len(given(parts)) > 2000 for parts in made]) > 0.003


def test_brief_answers_leave_the_users_prompts_whole(gguf_of):
    prompts = [Prompt.of("Hello")]
    scripts = Scripts(Template(Model(gguf_of())), prompts, 0, 8192, 8192, brief=128)
    assert [turn.most for turn in turns(scripts[0].parts)] == [2048]
    made = [scripts[number] for number in range(1000, 1200)]
    assert {turn.most for own in made for turn in turns(own.parts)} == {128}
    assert max(own.length for own in made) < 1000


def test_a_tools_result_follows_only_a_call_of_that_tool(folder_of):
    teacher = tokenizer_of(folder_of(template=WITH_TOOLS))
    prompter = SelfPrompter(Template(teacher))
    made = (prompter.conversation(Random(seed), 8000) for seed in range(200))
    parts = next(own for own in made if turns(own)[0].expects and isinstance(own[1], Write))
    name = turns(parts)[0].expects.rpartition("}")[2]
    for said, goes_on in (
        (f'<tool_call>\n{{"name": "{name}"}}\n</tool_call>', True),
        (f"I can't use {name}.", False),
    ):
        conversation = Conversation(Script(parts, 8000), teacher)
        while conversation.turn.role != Role.ANSWER:
            conversation.end_turn(whole=True)
        feed(conversation, [*teacher.tokenize(said), min(teacher.end_tokens)])
        assert conversation.finished != goes_on
        assert ("<|im_start|>tool\n" in teacher.text(conversation.tokens)) == goes_on


def feed(conversation, tokens):
    ranks = np.zeros((len(tokens), TOP_K))
    return conversation.take(tokens, ranks, ranks)


@pytest.mark.parametrize("period", [1, 7, 40])
@pytest.mark.parametrize("part", [1, 24])
def test_an_answer_that_loops_is_cut_near_its_start(gguf_of, period, part):
    rng = np.random.default_rng(period)
    fresh, loop = (rng.integers(5, tiny.VOCAB, count).tolist() for count in (300, period))
    tokens = fresh + loop * (2000 // period)
    conversation = Conversation(Script([[7], Write(Role.ANSWER, 0, 2048)], 4000), Model(gguf_of()))
    while not conversation.finished:
        feed(conversation, tokens[conversation.written :][:part])
    assert 280 < len(conversation.sample()) < 300 + period + 40
    assert conversation.written < 300 + 4 * period + 130


@pytest.mark.parametrize("stop", [1, 3])
def test_resumed_text_is_the_same(gguf_of, tmp_path, monkeypatch, stop):
    monkeypatch.setattr(shards, "_SHARD_SECONDS", 0)
    monkeypatch.setattr("distill.generate.capacity._MOST_ON_CPU", 2)

    def write(name, saved=lambda: None):
        cache, path = Cache(tmp_path / name, ""), gguf_of()
        allowance = Allowance(tokens=4000, saved=saved)
        options = {"placement": place("cpu", 1, 0, 0), "seed": 3}
        generate.fill_cache(Weights(path), Model(path), [], cache, allowance, **options)
        return [sample.tobytes() for sample in cache.samples()]

    def interrupt():
        if len(Cache(tmp_path / "broken", "").shards) == stop:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write("broken", interrupt)
    assert write("broken") == write("whole")
