"""Gathers samples into shards, so that little waits in memory and a crash loses little."""

from collections.abc import Iterable, Iterator
from time import monotonic

from distill.formats.samples import Sample

_SHARD_BYTES = 64 << 20
_SHARD_SECONDS = 60


def sharded(groups: Iterable[list[Sample]]) -> Iterator[list[Sample]]:
    """Each shard is given before the next group is taken, and no group is parted."""
    shard: list[Sample] = []
    size, began = 0, monotonic()
    for samples in groups:
        shard += samples
        size += sum(sample.nbytes for sample in samples)
        if shard and (size > _SHARD_BYTES or monotonic() - began > _SHARD_SECONDS):
            yield shard
            shard, size, began = [], 0, monotonic()
    if shard:
        yield shard
