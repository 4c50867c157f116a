"""N-grams come from earlier answers too."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from distill.decode.cost import ON_KERNEL, AssumedCosts
from distill.decode.drafters.lookup import History, LookupDrafter
from distill.decode.proposers.controller import Controller
from distill.decode.sampling import Sampler
from distill.engine.engine import Engine
from distill.engine.request import Request
from tests.markov import (
    adaptive,
    markov,
)

VOCAB = 300
TOKENS = st.lists(st.integers(0, 3), min_size=1, max_size=24)


def remembering(answers, tokens=1000):
    history = History(tokens)
    for own in answers:
        history.add(own)
    return history


def longest(context, text):
    """Tries every ending at every place that something follows."""
    lengths = range(1, min(len(context), 16) + 1)
    found = (n for n in lengths for at in range(len(text) - n) if text[at : at + n] == context[-n:])
    return max(found, default=0)


@given(TOKENS, st.lists(TOKENS, max_size=3))
def test_a_match_lies_within_one_text_and_beats_the_contexts(context, answers):
    match = LookupDrafter(VOCAB).match(context, remembering(answers))
    own = longest(context, context)
    if not (match and match.source == "history"):
        assert (match.length if match else 0) == own
        return
    assert own < match.length == max(longest(context, text) for text in answers)
    assert bytes([*context[-match.length :], match.token]) in b"-".join(map(bytes, answers))


def test_only_the_newest_tokens_are_kept():
    history = remembering([range(10, 40), range(40, 70)], tokens=35)
    assert len(history.text) == 35 and not LookupDrafter(VOCAB).match([11, 12], history)
    assert LookupDrafter(VOCAB).match([41, 42], history).token == 43


def test_an_answer_like_an_earlier_one_takes_fewer_steps():
    counting = 12 * np.roll(np.eye(VOCAB, dtype=np.float32), 1, 1)

    def second_answer(history):
        drafting = adaptive(Controller(lambda _: AssumedCosts(0.1, ON_KERNEL)))
        engine = Engine([markov(counting)], drafting, history=history)
        for prompt, length in (([1, 10], 100), ([2, 20], 80)):
            sequence = engine.submit(Request(prompt, Sampler(0, 0), length))
            list(engine.events_of(sequence))
        return sequence

    with_history, without = second_answer(1000), second_answer(0)
    assert with_history.answer == without.answer == list(range(21, 101))
    assert with_history.counts.steps < without.counts.steps / 3
