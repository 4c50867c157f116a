"""Several sequences on a simulated clock: rows go where they pay, and speculation gives way."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distill.decode.cost import Costs
from distill.decode.proposers import Effort, Proposal
from distill.decode.proposers import adaptive as adapting
from distill.decode.proposers.controller import Controller
from distill.decode.tree import Node
from distill.engine import sequence
from distill.engine.drafting import Drafting
from distill.engine.engine import Engine
from tests.decode.test_controller import VOCAB, mostly
from tests.engines import greedy, run
from tests.markov import CheapCosts, Markov, adaptive, model_drafter


def speed(monkeypatch, clients, agreement, free_rows):
    """A pass costs one step up to `free_rows`, and then grows with them."""
    now, rng = [0.0], np.random.default_rng(0)
    for module in (sequence, adapting):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])

    def spend(share, rows):
        now[0] += share * max(1, rows / free_rows) * rng.lognormal(0, 0.05)

    drafting = Drafting()
    if agreement:
        slots = Markov(mostly(agreement), partial(spend, 0.12), clients).slots
        drafting = adaptive(Controller(partial(Costs, 0.15)), *map(model_drafter, slots))
    engine = Engine(Markov(mostly(1), partial(spend, 1), clients).slots, drafting)
    starts = range(0, 50 * clients, 50)
    for start, made in zip(starts, run(engine, *(greedy([s], 900) for s in starts)), strict=True):
        assert made.answer == [(start + n + 1) % VOCAB for n in range(900)]
    return 900 * clients / now[0]


@pytest.mark.parametrize("clients", [2, 4, 8])
@pytest.mark.parametrize("agreement", [0.05, 0.75])
def test_a_draft_never_costs_over_two_percent_where_rows_are_dear(monkeypatch, clients, agreement):
    assert speed(monkeypatch, clients, agreement, 2) > 0.98 * speed(monkeypatch, clients, 0, 2)


@pytest.mark.parametrize("clients", [2, 4, 8])
def test_it_still_gains_while_rows_are_cheap(monkeypatch, clients):
    rows = 4 * clients
    assert speed(monkeypatch, clients, 0.75, rows) > 1.6 * speed(monkeypatch, clients, 0, rows)


@given(st.lists(st.lists(st.floats(0.01, 1), max_size=5), min_size=2, max_size=5))
def test_no_guess_is_left_out_for_a_less_likely_one(chances):
    def proposal(own):
        nodes = [Node(0)]
        for chance in own:
            nodes.append(nodes[-1].grow(1, chance))
        return Proposal(nodes, 1, effort=Effort())

    costs = CheapCosts()
    costs.verify = [1, *[99] * 15]  # so that only an uneven step can pay
    controller, proposals = Controller(lambda _: costs), list(map(proposal, chances))
    controller.expect(len(proposals))
    step = controller.share_out(proposals)
    taken = [node.chance for nodes in step.nodes for node in nodes[1:]]
    left = [
        n.chance for p, own in zip(proposals, step.nodes, strict=True) for n in p.nodes[len(own) :]
    ]
    assert min(taken, default=1) >= max(left, default=0)
    assert (
        min(taken, default=1) > 0.03 * len(proposals) - 1e-9 or len(set(map(len, step.nodes))) > 1
    )
