from itertools import islice

import numpy as np
import pytest

from distill.formats.cache import joined
from distill.pruning.calibration import some_joined
from distill.train.batches import endless
from tests import tiny

OPENING = [1, 2, 3]


def conversations(seed, count=12):
    lengths = np.random.default_rng(seed).integers(10, 96, count)
    samples = [s[:length] for s, length in zip(tiny.samples(count), lengths, strict=True)]
    for number, sample in enumerate(samples):
        sample["token"][:4] = [*OPENING, 10 + number]
    return samples


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("context", [96, 200, 8192])
@pytest.mark.parametrize("join", [lambda s, context: joined(s, 3, context), some_joined])
def test_joining_fits_the_context_and_drops_only_openings(join, context, seed):
    samples = conversations(seed)
    sequences = join(samples, context)
    assert all(len(s) <= context and s["token"][:3].tolist() == OPENING for s in sequences)
    before, after = (np.concatenate([s[3:] for s in x]) for x in (samples, sequences))
    assert np.array_equal(before, after)
    assert context == 96 or len(sequences) < len(samples)


def test_training_meets_contexts_longer_than_any_conversation():
    batches = islice(endless(conversations(0), 300, 8192, seed=0), 4)
    longest = [max(map(len, batch)) for batch in batches]
    assert min(longest) < 96 < max(longest)


def test_answers_to_one_prompt_each_keep_the_prompt():
    samples = sorted(conversations(0), key=len)
    for sample in samples[1:]:
        sample["token"][3:8] = 4
    batches = list(islice(endless(samples, 150, 8192, seed=0), 20))
    for sequence in [*some_joined(samples, 8192), *(s for batch in batches for s in batch)]:
        answers = sum(s[8:].tobytes() in sequence.tobytes() for s in samples[1:])
        assert np.count_nonzero(sequence["token"] == 4) == 5 * answers
