import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from distill.formats.samples import ROW, Samples
from distill.train.swapping import rare_tokens, swapped

COMMON = 10  # Tokens below this are in every conversation.


def conversation(number):
    """It has four words of its own. The teacher's first guess is always the next token."""
    rng = np.random.default_rng(number)
    tokens = rng.choice([*range(COMMON), *range(COMMON + 4 * number, COMMON + 4 * number + 4)], 200)
    sample = np.zeros(len(tokens), ROW)
    sample["token"], sample["top"][:, 0] = tokens, np.roll(tokens, -1)
    return sample


TEXT = Samples.of([conversation(number) for number in range(40)])


def test_rare_tokens_are_those_of_few_conversations():
    assert rare_tokens(TEXT).tolist() == list(range(COMMON, COMMON + 4 * len(TEXT)))


@given(st.integers(0, len(TEXT) - 1), st.integers(0, 1000))
def test_a_swap_holds_throughout_and_the_teacher_follows_once_it_can_be_copied(number, seed):
    old = TEXT[number]
    new = swapped(old, rare_tokens(TEXT), np.random.default_rng(seed))
    assert np.array_equal(old, conversation(number))
    pairs = set(zip(old["token"].tolist(), new["token"].tolist(), strict=True))
    assert len(pairs) == len(set(old["token"]))
    assert all(was == now or min(was, now) >= COMMON for was, now in pairs)
    for row, following in enumerate(old["token"][1:]):
        was_seen = following in old["token"][: row + 1]
        assert new["top"][row, 0] == (new["token"][row + 1] if was_seen else following)


def test_over_half_of_the_repeated_rare_words_are_swapped():
    rare, rng = rare_tokens(TEXT), np.random.default_rng(0)
    changed = [(swapped(s, rare, rng)["token"] != s["token"])[s["token"] >= COMMON] for s in TEXT]
    assert 0.5 < np.concatenate(changed).mean() < 0.7
