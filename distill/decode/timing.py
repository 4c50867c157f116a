"""Times a target's batches and drafters' passes briefly, for predicting speed."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from time import perf_counter

import numpy as np

from distill.decode.cost import COLD_STEPS, LARGEST_BATCH, expected_speedup, expected_steady_speedup
from distill.decode.drafters import Drafter
from distill.decode.sampling import Guess, Sampler
from distill.llamacpp import Slot
from distill.llamacpp.contexts.passes import alone

ROOM = 2 * LARGEST_BATCH  # that the target needs beyond its text

# llama.cpp keeps its graph while the size stays the same, as it does in plain decoding.
_SIZES = (1, 1, 1, 2, 3, 4, 6, 8, LARGEST_BATCH)
_LEAST_ROUNDS = 3
_MOST_ROUNDS = 10
_SECONDS = 4  # A target that is fast enough gets more rounds.
_PASSES = 3  # of a drafter, between two of the target


@dataclass(frozen=True)
class Timings:
    step: float  # seconds for one plain token
    verify: list[float]  # in plain steps, by how many tokens are drafted
    drafts: list[float]  # one pass of each drafter, in plain steps
    on_gpu: bool = False

    def speedup(self, draft: float, agreement: float) -> float:
        """Predicts the decoder's, with a draft of this cost and agreement."""
        predict = expected_steady_speedup if self.on_gpu else expected_speedup
        return predict(self.verify, draft, agreement)


class _NoRanking(Sampler):
    """Dummy models give equal logits, which take far longer to rank than real ones."""

    def guess(self, logits: np.ndarray, tokens: np.ndarray | None = None) -> Guess | None:
        return None


def time_steps(target: Slot, drafters: Sequence[Drafter] = ()) -> Timings:
    """Times them after `target`'s text. They take turns, so caches are as cold as in decoding."""
    text = list(target.tokens)
    batches: dict[int, list[float]] = {size: [] for size in _SIZES}
    passes: list[list[float]] = [[] for _ in drafters]
    for drafter in drafters:
        drafter.align(text, 0)
        alone(drafter.read(text))
        _drafting(drafter, text)  # The first passes load its weights, and a GPU records them.
    least = max(_LEAST_ROUNDS * len(_SIZES), 5 * len(drafters))
    deadline = perf_counter() + _SECONDS
    tokens_in_turn = cycle(text)  # A batch's cost depends on how many experts its tokens share.
    for turn in range(max(_MOST_ROUNDS * len(_SIZES), least)):
        if turn >= least and perf_counter() > deadline:
            break
        size = _SIZES[turn % len(_SIZES)]
        tokens = list(islice(tokens_in_turn, min(size, target.room)))
        target.mark()
        warm_up(target, tokens)
        began = perf_counter()
        target.feed(tokens, len(tokens))
        target.rewind(len(text) + 1)
        batches[size].append(perf_counter() - began)
        if drafters:
            passes[turn % len(drafters)].append(_drafting(drafters[turn % len(drafters)], text))
        target.rewind(len(text))
    sizes = sorted(batches)
    seconds = np.interp(np.arange(LARGEST_BATCH) + 1, sizes, [np.median(batches[n]) for n in sizes])
    step = float(seconds[0])
    verify = np.maximum(seconds / step, 1).tolist()
    drafts = [float(np.median(times)) / step for times in passes]
    return Timings(step, verify, drafts, bool(target.model.gpu_layers))


def warm_up(context: Slot, tokens: list[int]) -> None:
    """Brings a GPU to where it replays a batch of this shape, as it does in decoding."""
    held = len(context.tokens)
    for _ in range(COLD_STEPS if context.model.gpu_layers else 0):
        context.feed(tokens, len(tokens))
        context.rewind(held)


def _drafting(drafter: Drafter, text: list[int]) -> float:
    contexts = [text + text[:1] * (2 + n) for n in range(_PASSES)]
    began = perf_counter()
    drafter.align(text, len(text))
    for context in contexts:
        alone(drafter.guess(context, _NoRanking(0, 0)))
    return (perf_counter() - began) / _PASSES
