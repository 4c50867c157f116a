"""The controller on a simulated clock, so nothing here depends on the machine."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distill.decode.cost import Costs, Routing
from distill.decode.drafters.lookup import LookupDrafter
from distill.decode.proposers import adaptive as adapting
from distill.decode.proposers.controller import Controller
from distill.decode.sampling import Sampler
from distill.engine import sequence
from distill.eval.race import answer
from distill.formats.gguf_file import GGUFFile
from tests.markov import (
    adaptive,
    fixed,
    markov,
    model_drafter,
)

VOCAB = 2500  # the target counts upwards, so within one lap no n-gram repeats
STEPPED = [1, 1.4, 1.9, 1.5, 2.3, 2.6, 2.9, 3.0, *np.linspace(3.4, 6, 8)]


def guessing(right):
    """Logits of a draft that is right at the marked tokens, and equally sure of itself at all."""
    logits = np.zeros((VOCAB, VOCAB), np.float32)
    logits[np.arange(VOCAB), (np.arange(VOCAB) + np.where(right, 1, 7)) % VOCAB] = 12
    return logits


def mostly(share):
    return guessing(np.random.default_rng(0).random(VOCAB) < share)


class Machine:
    """Time is in plain steps."""

    def __init__(self, monkeypatch, logits, draft_cost, verify=STEPPED, loading=()):
        loading = list(loading)  # what the draft's first passes take besides
        self.now, self.sizes, self.read, self._rng = 0.0, Counter(), 0, np.random.default_rng(0)
        for module in (sequence, adapting):
            monkeypatch.setattr(module, "perf_counter", lambda: self.now)

        def verifying(tokens):
            self.sizes[tokens] += 1
            self._spend(verify[min(tokens, 16) - 1])

        def drafting(tokens):
            self.read += tokens
            self._spend(draft_cost * (0.75 + 0.25 * tokens) + (loading.pop() if loading else 0))

        self.target = markov(mostly(1), verifying)
        self.model = model_drafter(markov(logits, drafting), VOCAB)
        self.controller = adaptive(Controller(partial(Costs, 0.15)), self.model)

    def _spend(self, steps):
        self.now += steps * self._rng.lognormal(0, 0.05)

    def run(self, prompt, tokens, proposer=None):
        made = answer(self.target, prompt, tokens, Sampler(0, 0), proposer or self.controller)
        assert made.tokens == [(prompt[-1] + n + 1) % VOCAB for n in range(tokens)]
        return made.counts


@pytest.mark.parametrize("share, draft_cost", [(0.5, 0.05), (0.8, 0.05), (0.95, 0.1), (0.8, 0.5)])
def test_it_is_about_as_fast_as_the_best_fixed_length(monkeypatch, share, draft_cost):
    machine = Machine(monkeypatch, mostly(share), draft_cost)
    runs = [machine.run([0], 1500, fixed(machine.model, n)) for n in (0, 1, 2, 3, 7)]
    best = max(counts.tokens_per_second for counts in runs)
    assert machine.run([0], 1500).tokens_per_second > 0.94 * best


def test_it_learns_that_four_tokens_are_cheaper_than_three(monkeypatch):
    machine = Machine(monkeypatch, mostly(0.7), 0.05)
    machine.run([0], 1500)
    assert machine.sizes[4] > 0.7 * machine.sizes.total() and machine.sizes[3] < 10


@pytest.mark.parametrize("draft_cost", [0.05, 0.4])
def test_a_useless_draft_costs_under_three_percent(monkeypatch, draft_cost):
    assert Machine(monkeypatch, mostly(0), draft_cost).run([0], 2000).tokens_per_second > 0.97


def test_it_recovers_when_the_text_gets_easy(monkeypatch):
    machine = Machine(monkeypatch, guessing(np.arange(VOCAB) > 1000), 0.1)
    hard = machine.run([0], 900)
    assert hard.model_steps < 0.1 * hard.steps
    assert machine.run([900], 1000).tokens_per_second > 1.5


def test_the_draft_reads_a_prompt_only_if_the_answer_will_repay_it(monkeypatch):
    machine = Machine(monkeypatch, mostly(0.9), 0.1)
    assert machine.run(list(range(1500)), 8).drafted == machine.read == 0
    assert machine.run(list(range(1500)), 300).accepted > 100 and machine.read > 1500


def test_ngrams_are_used_beside_a_useless_model(monkeypatch):
    counts = Machine(monkeypatch, mostly(0), 0.1).run([*range(300), 0], 290)
    assert counts.tokens_per_step > 3 and counts.model_steps < 5


def test_a_draft_that_was_slow_to_load_is_not_left_idle(monkeypatch):
    warm, cold = (
        Machine(monkeypatch, mostly(0.8), 0.3, loading=loading).run([0, 1, 2, 3], 300)
        for loading in ([], [20, 20])
    )
    assert cold.model_steps > 0.9 * warm.model_steps > 50


@pytest.mark.parametrize("share", [0, 0.15, 0.3])
@pytest.mark.parametrize("draft_cost", [0.001, 0.03, 0.5])
def test_a_weak_draft_comes_within_three_percent_of_lookup(monkeypatch, share, draft_cost):
    garbled = np.random.default_rng(1).random(1200) < 0.25
    prompt = [*np.where(garbled, VOCAB - 1, np.arange(1200)).tolist(), 0]
    machine = Machine(monkeypatch, mostly(share), draft_cost)
    ngrams = adaptive(Controller(partial(Costs, 0.15)))
    lookup, drafted = (
        (machine.run(prompt, 1100, proposer) + machine.run(prompt, 1100, proposer))
        for proposer in (ngrams, machine.controller)
    )
    assert drafted.tokens_per_second > 0.97 * lookup.tokens_per_second > 1.1


def test_a_drafts_pass_is_told_apart_from_its_reading():
    costs, rng = Costs(0.1), np.random.default_rng(0)
    for tokens in rng.choice([1, 3, 5, 9, 12], 300):
        costs.timed_verify(0, 1)
        costs.timed_draft(tokens, 0.4 + 0.02 * (tokens - 1))
    assert (costs.draft, costs.read) == pytest.approx((0.4, 0.02), rel=0.15)


def test_runner_ups_fill_only_slots_that_are_cheap(monkeypatch):
    second = mostly(0.5) + 11.5 * (mostly(1) > mostly(0.5))
    second[np.arange(VOCAB), (np.arange(VOCAB) + 7) % VOCAB] += 11.5 * (
        mostly(0.5).argmax(1) == mostly(1).argmax(1)
    )

    def side_rows(verify):
        machine = Machine(monkeypatch, second, 0.2, verify)
        counts = machine.run([0], 1000)
        return (counts.drafted - counts.drafted_at.total()) / counts.steps

    assert side_rows([1, 1, 1, 1, *range(4, 16)]) > 0.7
    assert side_rows([1, 1, *range(3, 17)]) < 0.1


def test_a_busy_machine_is_not_mistaken_for_a_costly_batch():
    costs, rng = Costs(0.1), np.random.default_rng(0)
    for step in range(600):
        drafted = int(rng.integers(3)) + (step >= 300)
        costs.timed_verify(
            drafted, STEPPED[drafted] * (1 if step < 300 else 3) * rng.lognormal(0, 0.05)
        )
    assert costs.verify[3] / costs.verify[1] == pytest.approx(1.5 / 1.4, rel=0.1)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40))
def test_lookup_continues_the_latest_of_the_longest_matches(context):
    matches = [
        (length, end)
        for end in range(1, len(context))
        for length in range(1, min(end, 16) + 1)
        if context[end - length : end] == context[-length:]
    ]
    found = LookupDrafter(4).match(context)
    assert (found and (found.length, found.token)) == (
        (max(matches)[0], context[max(matches)[1]]) if matches else None
    )


def test_rows_are_first_priced_by_the_experts_that_they_bring(gguf_of):
    routing = Routing.of(GGUFFile(gguf_of("granite-moe", num_local_experts=8)))
    assert routing.used == 0.25 and Routing.of(GGUFFile(gguf_of())).share == 0
    assert routing.added(1) == 0 and routing.added(4) / routing.share == pytest.approx(1.4, abs=0.1)
    assert Costs(1, routing=routing).verify[3] > 1.5 > Costs(1).verify[3]


@pytest.mark.parametrize(("row", "is_long"), [(0.02, True), (0.9, False)])
def test_a_long_copy_goes_past_16_rows_only_where_that_repays(monkeypatch, row, is_long):
    machine = Machine(monkeypatch, mostly(0), 1)

    def read(rows):
        machine.sizes[rows] += 1
        machine._spend(1 + 0.05 * min(rows - 1, 15) + row * max(rows - 16, 0))

    target = markov(mostly(1), read)
    drafting = adaptive(Controller(partial(Costs, 1)))
    for _ in range(2):
        machine.sizes.clear()
        answer(target, [*range(2400), 0], 2300, Sampler(0, 0), drafting)
    long = sum(count for rows, count in machine.sizes.items() if 16 < rows <= 64)
    assert (long > machine.sizes.total() / 2) == is_long
