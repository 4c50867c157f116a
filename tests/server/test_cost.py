"""A token costs the same late in an answer as early. Work is counted in calls, not timed."""

import cProfile
import pstats

import pytest

from distill.server.answering import Answering, Defaults
from distill.server.requests import Chat
from distill.templates.template import Template
from tests.engines import opened

TEXT = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
CALL = {"tools": [{"function": {"name": "write", "parameters": TEXT}}], "tool_choice": "required"}


@pytest.mark.parametrize("fields", [{}, {"logprobs": True, "stop": "never"}, CALL])
def test_ten_times_the_answer_is_ten_times_the_work(gguf_of, fields):
    engine = opened(gguf_of(), context=4096)
    model = engine.context.model
    answering = Answering(Template(model), "m", 4096, Defaults())
    (letter,) = model.tokenize("a")

    def calls(tokens):
        asked = {"messages": [{"role": "user", "content": "Go"}], "max_tokens": tokens}
        asked |= {"logit_bias": {letter: 100}, "temperature": 0, "stream": True}
        job = answering.chat(Chat.model_validate(asked | fields))
        with cProfile.Profile() as profile:
            events = engine.events_of(engine.submit(next(job.requests)))
            chunks = [chunk for event in events for chunk in job.reply.chunks(0, event)]
        assert len(chunks) > 0.8 * tokens
        return pstats.Stats(profile).total_calls

    calls(300)
    assert calls(3000) < 10.5 * calls(300)
