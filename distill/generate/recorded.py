"""Puts answers that a server recorded into the cache, so that the teacher need not write them."""

from collections.abc import Iterable, Sequence
from functools import cache as once
from hashlib import sha256

import numpy as np
import torch

from distill.formats.cache import ROW, Cache, Sample
from distill.generate.batch import as_features
from distill.llamacpp import Context, Model, open_context
from distill.util.budget import Allowance
from distill.util.progress import progress
from distill.util.units import show_count

_SHARD_BYTES = 64 << 20
_LONGEST = 4096  # tokens


def copy_recorded(
    samples: Iterable[Sample],
    cache: Cache,
    allowance: Allowance,
    target: Model,
    layers: Sequence[int],
    threads: int,
) -> int:
    """Counts the recorded tokens that are then in the cache, which may have had some before.

    For a head, the target reads each sample again for its states.
    """
    cached = {_key(sample) for sample in cache.samples()}
    seen = set()
    length = min(target.trained_context, _LONGEST)
    reader = once(lambda: open_context(target, length, threads))
    shard: list[Sample] = []
    rows = written = total = 0
    with progress("recorded") as advance:
        for whole in samples:
            sample = whole[:length]
            if not sample["role"].any() or (key := _key(sample)) in seen:
                continue
            seen.add(key)
            tokens = int(np.count_nonzero(sample["role"]))
            if key in cached:
                total += tokens
                continue
            used = allowance.used(cache.written + written)
            if (used >= 1 and len(seen) > 2) or rows + len(sample) > cache.room:
                break
            shard.append(_with_states(sample, reader(), layers, cache.row) if layers else sample)
            rows += len(sample)
            written += tokens
            total += tokens
            advance(used, f"{show_count(cache.written + written)} tokens")
            if rows * cache.row.itemsize > _SHARD_BYTES:
                cache.append(shard, cache.scripts)
                allowance.saved()
                shard = []
                rows = written = 0
        if shard:
            cache.append(shard, cache.scripts)
        advance(1, f"{show_count(total)} tokens")
    return total


def _key(sample: Sample) -> bytes:
    return sha256(sample["token"].tobytes()).digest()


def _with_states(sample: Sample, reader: Context, layers: Sequence[int], row: np.dtype) -> Sample:
    reader.states.watch(layers)
    reader.rewind(0)
    reader.feed_for_states(sample["token"].tolist())
    rows = np.zeros(len(sample), row)
    rows[list(ROW.names or ())] = sample
    rows["features"] = as_features(torch.from_numpy(reader.states.at(layers, 0, len(sample))))
    return rows
