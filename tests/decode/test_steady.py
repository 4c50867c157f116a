"""Decoding on a simulated GPU, which replays a graph only once a shape has come three times."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distill.decode import timing
from distill.decode.cost import Costs, expected_steady_speedup
from distill.decode.drafters.lookup import LookupDrafter
from distill.decode.proposers import adaptive as adapting
from distill.decode.proposers.controller import Controller
from distill.decode.proposers.shapes import Shapes
from distill.decode.proposers.steady import Steady
from distill.decode.sampling import Sampler
from distill.decode.tree import as_batch, chain
from distill.engine import sequence
from distill.engine.drafting import Drafting
from distill.engine.widths import kept_shapes
from distill.eval.race import answer
from tests.decode.test_controller import VOCAB, guessing, mostly
from tests.markov import (
    adaptive,
    fixed,
    markov,
    model_drafter,
)

# In milliseconds: building the graph and starting each kernel, and then recording them.
EAGER, CAPTURE = 4.0, 2.0
PYTHON = 0.03  # for a token, and again for each guess
STEPS = [1.5, 5, 30]
# N-grams often match here, and what they offer is nearly always wrong.
CONFUSING = [*np.random.default_rng(2).integers(VOCAB, size=3000).tolist(), 0]


class Gpu:
    def __init__(self, monkeypatch, step, logits, draft_cost, row=0.03, jump=None):
        """Above `jump` rows the card changes to a kernel that takes 1.6 times as long."""
        self.now, self.states, self._rng = 0.0, Counter(), np.random.default_rng(0)
        for module in (sequence, adapting, timing):
            monkeypatch.setattr(module, "perf_counter", lambda: self.now)
        self.rows = []

        def replay(rows):
            self.rows.append(rows)
            return step * (1 + row * (rows - 1)) * (1.6 if rows > (jump or rows) else 1)

        verifying = self._device(replay, 1, self.states)
        drafting = self._device(lambda rows: draft_cost * step * (1 + rows / 100), 0.3, Counter())

        def in_pairs(rows):  # as `DraftSlot` reads
            for part in [2] * -(-rows // 2) if rows <= 7 else [rows, 2]:
                drafting(part)

        self.target = markov(mostly(1), verifying)
        self.target.model.gpu_layers = -1
        self.model = model_drafter(markov(logits, in_pairs), VOCAB)

    def _device(self, replay, slowness, states):
        shapes = [0, 0]

        def spend(rows):
            state = "eager" if rows != shapes[-1] else "capture" if rows != shapes[-2] else "replay"
            shapes.append(rows)
            states[state] += 1
            extra = slowness * {"eager": EAGER, "capture": CAPTURE, "replay": 0}[state]
            self.now += (replay(rows) + extra + PYTHON) * self._rng.lognormal(0, 0.05)

        return spend

    def drafting(self, drafted=True, shapes=lambda _: Shapes()):
        controller = Controller(partial(Costs, 0.15), trees=False, shapes=shapes)
        return adaptive(controller, self.model if drafted else None)

    def speed(self, proposer, prompt=(0,), tokens=2400):
        made = answer(self.target, list(prompt), tokens, Sampler(0, 0), proposer)
        assert made.tokens == [(prompt[-1] + n + 1) % VOCAB for n in range(tokens)]
        return made.counts.tokens_per_second


def patchy(share):
    """A prompt in which this share of the answer's pairs of tokens stands."""
    starts = np.flatnonzero(np.random.default_rng(3).random(VOCAB // 2) < share) * 2
    return [*CONFUSING[:-1], *np.stack([starts, starts + 1, starts * 7 % VOCAB], 1).flat, 0]


@pytest.mark.parametrize("step", STEPS)
def test_choosing_a_size_in_every_step_loses(monkeypatch, step):
    gpu = Gpu(monkeypatch, step, mostly(0), 0.3)
    assert gpu.speed(gpu.drafting(shapes=None), CONFUSING, 1200) < 0.95 * gpu.speed(
        Drafting(), CONFUSING
    )


@pytest.mark.parametrize("step", STEPS)
def test_ngrams_that_are_seldom_right_still_gain(monkeypatch, step):
    gpu, prompt = Gpu(monkeypatch, step, mostly(0), 0.1), [int(token) for token in patchy(0.3)]
    assert gpu.speed(gpu.drafting(drafted=False), prompt) > gpu.speed(Drafting(), prompt)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("draft_cost", [0.1, 0.3, 0.9])
@pytest.mark.parametrize("row", [0.03, 0.3])
def test_a_useless_draft_costs_under_three_percent(monkeypatch, step, draft_cost, row):
    gpu = Gpu(monkeypatch, step, mostly(0), draft_cost, row)
    assert gpu.speed(gpu.drafting(), CONFUSING) > 0.97 * gpu.speed(Drafting(), CONFUSING)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("share, draft_cost", [(0.6, 0.1), (0.8, 0.1), (0.95, 0.05), (0.85, 0.4)])
@pytest.mark.parametrize("row", [0.03, 0.3])
def test_a_good_draft_is_within_a_tenth_of_the_best_fixed_width(
    monkeypatch, step, share, draft_cost, row
):
    gpu = Gpu(monkeypatch, step, mostly(share), draft_cost, row)
    best = max(
        gpu.speed(fixed(gpu.model, n, gpu.drafting().controller), tokens=800) for n in range(8)
    )
    gpu.states.clear()
    assert gpu.speed(gpu.drafting()) > 0.9 * best
    assert gpu.states["replay"] > 0.9 * gpu.states.total()


@pytest.mark.parametrize("jump, share", [(3, 0.7), (5, 0.8), (6, 0.85), (12, 0.97)])
def test_it_finds_the_width_at_which_a_card_changes_kernel(monkeypatch, jump, share):
    gpu = Gpu(monkeypatch, 5, mostly(share), 0.02, row=0.01, jump=jump)
    drafting = gpu.drafting()
    gpu.speed(drafting)
    gpu.speed(drafting)
    best = gpu.speed(fixed(gpu.model, jump - 1, gpu.drafting().controller))
    assert gpu.speed(drafting) > 0.93 * best


@pytest.mark.parametrize("widest", [4, 8, 16])
def test_a_good_draft_goes_up_to_the_widest_shape_and_no_further(monkeypatch, widest):
    gpu = Gpu(monkeypatch, 5, mostly(0.99), 0.01, row=0.01)
    gpu.speed(gpu.drafting(shapes=lambda _: Shapes(Steady(widest=widest))))
    assert max(gpu.rows) == widest


def test_a_later_start_spends_its_first_answer_on_no_trial(monkeypatch, tmp_path):
    monkeypatch.setenv("DISTILL_CACHE", str(tmp_path))
    gpu, kept = Gpu(monkeypatch, 5, mostly(0.9), 0.05), partial(kept_shapes, "card", 16)
    first = gpu.speed(gpu.drafting(shapes=kept), tokens=150)
    gpu.speed(gpu.drafting(shapes=kept))
    gpu.rows.clear()
    assert gpu.speed(gpu.drafting(shapes=kept), tokens=150) > 1.1 * first
    assert len(set(gpu.rows[1:])) == 1
    (path,) = tmp_path.glob("widths/*.json")
    for damaged in ("", '{"usual": {"best": 99}}', '{"usual": []}'):
        path.write_text(damaged)
        assert kept(1).now.learnt == Steady().learnt


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("length, gain", [(150, 1.05), (20, 0.95)])
def test_long_copies_get_a_wide_shape_and_short_ones_cost_little(monkeypatch, step, length, gain):
    gpu = Gpu(monkeypatch, step, mostly(0.5), 0.1, row=0.05)
    prompt = [n for n in range(VOCAB - 100) if n % 400 >= 400 - length] + [0]
    two_shapes = gpu.speed(gpu.drafting(), prompt)
    monkeypatch.setattr(LookupDrafter, "is_in_a_copy", lambda *_: False)
    assert two_shapes > gain * gpu.speed(gpu.drafting(), prompt)


def test_it_leaves_plain_decoding_when_the_text_gets_easy(monkeypatch):
    gpu = Gpu(monkeypatch, 5, guessing(np.arange(VOCAB) > 600), 0.1, row=0.1)
    steady = gpu.drafting()
    gpu.speed(steady, tokens=500)
    assert steady.controller.width == 1
    assert gpu.speed(steady, [500], 1900) > 1.5 * gpu.speed(Drafting(), [500], 1900)


@pytest.mark.parametrize("step", STEPS)
def test_short_timings_are_of_a_replayed_graph_and_foresee_the_speed(monkeypatch, step):
    gpu = Gpu(monkeypatch, step, mostly(0.8), 0.2)
    gpu.target.feed(list(range(50)), 0)
    timings = timing.time_steps(gpu.target, [gpu.model])
    assert timings.step == pytest.approx(step, rel=0.08)
    assert timings.verify[7] == pytest.approx(1.21, rel=0.08)
    assert timings.drafts[0] == pytest.approx(0.2, rel=0.2)
    speedup = gpu.speed(gpu.drafting()) / gpu.speed(Drafting())
    assert timings.speedup(timings.drafts[0], 0.8) == pytest.approx(speedup, rel=0.15)


def test_no_loss_is_foreseen_where_plain_decoding_would_be_chosen():
    assert expected_steady_speedup(list(range(1, 17)), 0.9, 0.1) == 1


@given(st.lists(st.integers(0, 9), max_size=9), st.integers(0, 9))
def test_padding_goes_on_from_the_chain_and_cannot_be_accepted(drafted, width):
    nodes = chain(3, drafted)
    tokens, parents = as_batch(nodes, width)
    assert tokens[: len(nodes)] == [3, *drafted] and len(tokens) == max(width, len(nodes))
    assert parents == list(range(-1, len(tokens) - 1))
    assert nodes[-1].reveal(tokens[-1]).row is None
