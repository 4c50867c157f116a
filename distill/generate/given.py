"""Puts text that the teacher need not write into the cache: a corpus, or another model's."""

from collections.abc import Iterable, Iterator

import numpy as np

from distill.formats.cache import Cache
from distill.formats.samples import ROW, Role, Sample, written
from distill.generate.shards import sharded
from distill.llamacpp import Model
from distill.util.budget import Allowance
from distill.util.progress import Advance, progress
from distill.util.units import show_count

_PIECE = 1024  # tokens


def store(groups: Iterable[list[Sample]], cache: Cache, allowance: Allowance, source: str) -> None:
    """Takes groups of samples until the allowance is spent. A corpus has one for each passage."""
    passages, total = cache.passages, cache.written

    def allowed(advance: Advance) -> Iterator[list[Sample]]:
        nonlocal passages, total
        count = 0
        for group in groups if allowance.used(total) < 1 or not cache.shards else ():
            count += len(group)
            passages += source == "corpus"
            total += written(group)
            advance(used := allowance.used(total), f"{show_count(total)} tokens")
            is_last = used >= 1 and (bool(cache.shards) or count > 2)  # One is held out.
            yield group
            if is_last:
                return

    with progress(source) as advance:
        for shard in sharded(allowed(advance)):
            cache.append(shard, passages=passages, source=source)
            allowance.saved()
        advance(1, f"{show_count(total)} tokens")


def corpus_samples(text: str, tokenizer: Model) -> list[Sample]:
    """Gives a passage's samples, to be scored. A special token's name in it is only text."""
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
