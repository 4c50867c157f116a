"""Stand-ins for llama.cpp, whose distributions and costs are known exactly."""

import numpy as np
from scipy.stats import chisquare

from distill.decode.cost import LARGEST_BATCH, AssumedCosts
from distill.decode.drafters.lookup import LookupDrafter
from distill.decode.drafters.model import ModelDrafter
from distill.decode.proposers.adaptive import Adaptive
from distill.decode.proposers.controller import Controller
from distill.decode.proposers.fixed import FixedLength
from distill.engine.drafting import Drafting
from distill.llamacpp import Layout
from distill.llamacpp.contexts.best import Ranking
from distill.llamacpp.contexts.draft import DraftSlot
from distill.llamacpp.contexts.passes import Feed, Output, alone


class Markov:
    """A model and its context, whose logits depend on the last token alone.

    `spend` is told each pass's rows.
    """

    size = cells = 1 << 20
    capacity = 512
    end_tokens = control_tokens = frozenset()
    gpu_layers = 0
    suppressed = ()
    ranking = Ranking(None, 1, 0, 0)

    def __init__(self, logits, spend=lambda rows: None, slots=1):
        self.model, self.spend, self.layout = self, spend, Layout(slots)
        self.logits, self.vocab_size = logits.astype(np.float32), len(logits)
        self.slots = [MarkovSlot(self, number) for number in range(slots)]

    def run(self, feeds, meanwhile=None):
        self.spend(sum(len(feed.tokens) for feed in feeds))
        for feed in feeds:
            feed.slot.last = feed.tokens
            feed.slot.tokens += feed.tokens[: None if feed.parents is None else 1]
        wanted = (feed.tokens[len(feed.tokens) - feed.outputs :] for feed in feeds)
        return [Output(self.logits[tokens], slice(0, 0)) for tokens in wanted]

    def settle(self):
        pass


class MarkovSlot:
    size, room = Markov.size, Markov.capacity

    def __init__(self, context, number):
        self.context = self.model = context
        self.number, self.vocab_size, self.tokens = number, context.vocab_size, []

    def read(self, tokens, outputs=1, *_, more=False):
        return (yield Feed(self, tokens, outputs))

    def feed(self, tokens, outputs=1):
        return alone(self.read(tokens, outputs)).logits

    def tree(self, tokens, parents):
        return Feed(self, tokens, len(tokens), parents=parents)

    def follow(self, row):
        self.tokens.append(self.last[row])

    def rewind(self, length):
        del self.tokens[length:]

    def resume_point(self, length):
        return length

    go_back = rewind

    def mark(self):
        pass


def markov(logits, spend=lambda rows: None):
    return Markov(logits, spend).slots[0]


def model_drafter(slot, vocab_size=None):
    return ModelDrafter(DraftSlot(slot), vocab_size or slot.vocab_size)


class CheapCosts(AssumedCosts):
    """Nearly everything pays, however long it really takes, so trees are large."""

    def __init__(self, sequences=1):
        self.verify = self.uneven = [1 + 0.03 * drafted for drafted in range(LARGEST_BATCH)]
        self.draft, self.read = 0.02, 0.0


class Proposing(Drafting):
    def __init__(self, make, controller=None):
        super().__init__(controller)
        self._make = make

    def proposer(self, slot, request, history):
        return self._make(slot, history)


def fixed(drafter, length, controller=None):
    return Proposing(lambda *_: FixedLength(drafter, length), controller)


def adaptive(controller, *models):
    """Has n-grams, and a model for each slot or none."""

    def make(slot, history):
        model = models[slot.number] if models and models[0] else None
        return Adaptive(controller, LookupDrafter(slot.vocab_size), model, history)

    return Proposing(make, controller)


def eager(model, branches=True):
    return adaptive(Controller(CheapCosts, trees=branches), model)


def make_eager(drafting):
    """Its controller keeps its other settings."""
    for count in range(1, 9):
        drafting.controller._loads(count).costs = CheapCosts()
    return drafting


def feed_tree(slot, tokens, parents):
    return slot.context.run([slot.tree(tokens, parents)])[0].logits


def pooled_p_value(counts, probs):
    expected = probs / probs.sum() * counts.sum()
    if counts[expected == 0].any():
        return 0.0
    rare = expected < 5
    pooled = [np.append(x[~rare], x[rare].sum()) for x in (counts, expected)]
    return chisquare(*(x[pooled[1] > 0] for x in pooled)).pvalue
