"""A prediction is followed through the edits that an answer makes to it."""

from hypothesis import given
from hypothesis import strategies as st

from distill.decode.drafters.predicted import Prediction


def misses(predicted, answer):
    prediction, context, wrong = Prediction(predicted, 2), [0, 0], 0
    for token in answer:
        prediction.match([*context, 999])  # a guess that is then taken back
        prediction.align(len(context))
        match = prediction.match(context)
        wrong += not match or match.token != token
        context.append(token)
    return wrong


@given(st.integers(1, 90), st.integers(0, 9), st.integers(0, 9))
def test_an_edit_costs_its_own_tokens_and_one_more(place, removed, added):
    predicted = list(range(100, 200))
    answer = [*predicted[:place], *range(300, 300 + added), *predicted[place + removed :]]
    assert misses(predicted, answer) <= added + 1


def test_of_blocks_that_start_alike_the_next_is_taken():
    blocks = [[*range(20), *range(100 * n, 100 * n + 20)] for n in range(1, 6)]
    answer = [*blocks[0], *blocks[1], 777, *blocks[2], *blocks[3], *blocks[4]]
    assert misses([token for block in blocks for token in block], answer) == 2
