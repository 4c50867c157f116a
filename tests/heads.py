"""What the tests of every kind of head share."""

import numpy as np

from distill.decode.sampling import Sampler
from distill.eval.race import answer
from tests.markov import eager


def assert_greedy_output_is_the_targets(loaded, prompt, length, most):
    """A `length` of 0 leaves it to a controller that always drafts."""
    target, drafting = loaded
    drafting = drafting if length else eager(drafting.models[0])
    tokens = answer(target, prompt, most, Sampler(0, 0), drafting, length).tokens
    target.rewind(0)
    logits = target.feed(prompt + tokens[:-1], len(tokens))
    assert (logits.max(1) - logits[np.arange(len(tokens)), tokens]).max() < 0.02
