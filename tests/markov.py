"""Stand-ins for llama.cpp, whose distributions and costs are known exactly."""

import numpy as np
from scipy.stats import chisquare

from distill.decode.cost import LARGEST_BATCH, AssumedCosts
from distill.decode.drafters.lookup import LookupDrafter
from distill.decode.drafters.model import ModelDrafter
from distill.decode.proposers.controller import Controller


class Markov:
    """A context whose logits depend on the last token alone. `spend` is told each batch's size."""

    size, room, end_tokens, candidates = 1 << 20, 512, frozenset(), None

    def __init__(self, logits, spend=lambda tokens: None):
        self.model, self.tokens, self.spend = self, [[]], spend
        self.logits, self.vocab_size = logits.astype(np.float32), len(logits)

    def feed(self, tokens, outputs=1):
        self.spend(len(tokens))
        self.tokens[0] += tokens
        return self.logits[tokens[len(tokens) - outputs :]]

    def feed_tree(self, tokens, parents):
        self.spend(len(tokens))
        self.tree = tokens
        self.follow(0)
        return self.logits[tokens]

    def follow(self, row):
        self.tokens[0].append(self.tree[row])

    def rewind(self, length):
        del self.tokens[0][length:]

    def resume_point(self, length):
        return length

    def settle(self):
        pass

    def mark(self):
        pass


class CheapCosts(AssumedCosts):
    """Nearly everything pays, however long it really takes, so trees are large."""

    def __init__(self):
        self.verify = [1 + 0.03 * drafted for drafted in range(LARGEST_BATCH)]
        self.draft, self.read = 0.02, 0.0


def eager(model: ModelDrafter | None, vocab_size, branches=True):
    return Controller(LookupDrafter(vocab_size), model, CheapCosts(), branches)


def pooled_p_value(counts, probs):
    expected = probs / probs.sum() * counts.sum()
    if counts[expected == 0].any():
        return 0.0
    rare = expected < 5
    pooled = [np.append(x[~rare], x[rare].sum()) for x in (counts, expected)]
    return chisquare(*(x[pooled[1] > 0] for x in pooled)).pvalue
