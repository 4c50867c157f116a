from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distill.compute import distributed
from distill.formats.samples import Samples, joined, opening_of
from distill.pruning.calibration import some_joined
from distill.train.stream import Stream
from tests import tiny

OPENING = [1, 2, 3]


def conversations(seed, count=12):
    lengths = np.random.default_rng(seed).integers(10, 96, count)
    samples = [s[:length] for s, length in zip(tiny.samples(count), lengths, strict=True)]
    for number, sample in enumerate(samples):
        sample["token"][:4] = [*OPENING, 10 + number]
    return samples


def batches_of(samples, tokens):
    return (batch for step in stream_of(samples).steps(tokens) for _, batch in step.batches)


def stream_of(samples, **options):
    return Stream(samples, opening_of(samples), 8192, seed=0, **options)


def numbered(steps, count):
    """Gives each batch's tokens, by its number."""
    batches = (batch for step in islice(steps, count) for batch in step.batches)
    return {n: [s["token"].tolist() for s in own] for n, own in batches if n is not None}


@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 40), st.booleans())
def test_any_workers_go_on_from_any_step_with_the_same_batches(accumulate, workers, first, ahead):
    stream = stream_of(conversations(0), ahead=ahead)
    whole = numbered(stream.steps(150, accumulate), first + 3)
    found = {}
    for rank in range(workers):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(distributed, "world_size", lambda: workers)
            patch.setattr(distributed, "rank", lambda rank=rank: rank)
            with closing(stream.steps(150, accumulate, first)) as steps:
                assert len(next(stream_of(conversations(0)).steps(150, accumulate)).batches) == -(
                    -accumulate // workers
                )
                found |= numbered(steps, 3)
    assert found == {n: batch for n, batch in whole.items() if n >= first * accumulate}


def test_a_pass_reads_each_sample_once_and_a_late_start_reads_no_earlier_one():
    samples, read = conversations(0, 60), []
    lengths = Samples.of(samples).lengths
    lazy = Samples(lambda n: read.append(n) or samples[n], np.arange(60), lengths)
    stream = Stream(lazy, OPENING, 8192, seed=0)
    steps, tokens = stream.steps(300), 0
    while tokens < stream.rows:
        tokens += next(steps).tokens
    assert sorted(read) == [*range(60)] != read
    read.clear()
    assert next(stream.steps(300, first=10**12)).tokens == lengths[read].sum()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("context", [96, 200, 8192])
@pytest.mark.parametrize("join", [lambda s, context: joined(s, OPENING, context), some_joined])
def test_joining_fits_the_context_and_drops_only_openings(join, context, seed):
    samples = conversations(seed)
    sequences = join(samples, context)
    assert all(len(s) <= context and s["token"][:3].tolist() == OPENING for s in sequences)
    before, after = (np.concatenate([s[3:] for s in x]) for x in (samples, sequences))
    assert np.array_equal(before, after)
    assert context == 96 or len(sequences) < len(samples)


def test_training_meets_contexts_longer_than_any_conversation():
    batches = islice(batches_of(conversations(0), 300), 4)
    longest = [max(map(len, batch)) for batch in batches]
    assert min(longest) < 96 < max(longest)


def test_answers_to_one_prompt_each_keep_the_prompt():
    samples = sorted(conversations(0), key=len)
    for sample in samples[1:]:
        sample["token"][3:8] = 4
    batches = list(islice(batches_of(samples, 150), 20))
    for sequence in [*some_joined(samples, 8192), *(s for batch in batches for s in batch)]:
        answers = sum(s[8:].tobytes() in sequence.tobytes() for s in samples[1:])
        assert np.count_nonzero(sequence["token"] == 4) == 5 * answers
