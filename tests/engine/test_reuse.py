"""How much of a cached text is reused says nothing of a token that the asker does not know."""

from hypothesis import given
from hypothesis import strategies as st

from distill.engine.reuse import BLOCK, Origin, reusable

MARK = 0
TEXTS = st.lists(st.integers(0, 30), min_size=2, max_size=3 * BLOCK)


def reused(held, prompt, asked=None, scope="a"):
    return reusable(held, Origin("a", asked or len(held)), prompt, scope, {MARK})


@given(TEXTS, TEXTS)
def test_only_what_is_shared_is_reused_and_never_from_another_scope(held, more):
    for prompt in (more, held, held[: len(held) // 2] + more, held + more):
        count = reused(held, prompt)
        assert count <= len(prompt) and held[:count] == prompt[:count]
        assert reused(held, prompt, scope="b") == 0


@given(st.integers(1, 400), st.integers(1, 400))
def test_a_right_guess_shows_only_at_the_end_of_a_block(known, unknown):
    held = [1] * known + [7] * (1 + unknown)
    right, wrong = (reused(held, [1] * known + [guess, 9]) for guess in (7, 8))
    assert (right != wrong) == ((known + 1) % BLOCK == 0)


@given(TEXTS, TEXTS, TEXTS)
def test_a_next_turn_reuses_all_of_its_conversation(prompt, answer, question):
    held = prompt + answer
    assert reused(held, held + question, len(prompt)) == len(held)
    assert reused(held, [*held[:-1], 99, *question], len(prompt)) >= len(held) - 4
    assert reused(held, prompt, len(prompt)) == len(prompt)


def test_a_shared_system_message_is_reused_whole():
    system = [MARK, 5, 6, 7, MARK]
    assert reused([*system, 8, 9, 10, MARK], [*system, 8, 9, 11, MARK]) == len(system)
