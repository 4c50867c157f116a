"""Puts text that the teacher need not write into the cache: a corpus, or an earlier run's."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from time import monotonic

import numpy as np

from distill.formats.cache import Cache
from distill.formats.samples import ROW, Role, Sample, written
from distill.llamacpp import Model
from distill.util.budget import Allowance
from distill.util.progress import progress
from distill.util.units import show_count

Score = Callable[[list[Sample]], Iterable[Sample]]

_PIECE = 1024  # tokens
_SHARD_BYTES = 64 << 20
_SHARD_SECONDS = 60


def store(groups: Iterable[list[Sample]], cache: Cache, allowance: Allowance, source: str) -> None:
    """Takes groups of samples until the allowance is spent. A corpus has one for each passage."""
    shard: list[Sample] = []
    passages, total, size, began = cache.passages, cache.written, 0, monotonic()

    def append() -> None:
        cache.append(shard, passages=passages, source=source)
        allowance.saved()

    with progress(source) as advance:
        for group in groups if allowance.used(total) < 1 or not cache.shards else ():
            shard += group
            passages += source == "corpus"
            total += written(group)
            size += sum(sample.nbytes for sample in group)
            advance(used := allowance.used(total), f"{show_count(total)} tokens")
            if used >= 1 and (cache.shards or len(shard) > 2):  # One is held out.
                break
            if shard and (size > _SHARD_BYTES or monotonic() - began > _SHARD_SECONDS):
                append()
                shard, size, began = [], 0, monotonic()
        if shard:
            append()
        advance(1, f"{show_count(total)} tokens")


def corpus_samples(
    passages: Iterable[str], tokenizer: Model, score: Score, at_once: int = 1
) -> Iterator[list[Sample]]:
    """Gives each passage's samples. `score` is given those of so many passages `at_once`."""
    rest = iter(passages)
    while groups := [_pieces(text, tokenizer) for text in islice(rest, at_once)]:
        scored = iter(score([sample for group in groups for sample in group]))
        yield from (list(islice(scored, len(group))) for group in groups)


def _pieces(text: str, tokenizer: Model) -> list[Sample]:
    """A special token's name in a document is only text."""
    bos = [] if tokenizer.vocabulary.added_bos is None else [tokenizer.vocabulary.added_bos]
    tokens = np.array(tokenizer.tokenize(text, special=False), int)
    most = min(_PIECE, tokenizer.trained_context - 1) - len(bos)
    samples = []
    for part in np.array_split(tokens, -(-len(tokens) // most)) if len(tokens) > 1 else ():
        sample = np.zeros(len(bos) + len(part), ROW)
        sample["token"] = [*bos, *part]
        sample["role"] = Role.ANSWER
        samples.append(sample)
    return samples
