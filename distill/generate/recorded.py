"""Puts answers that a server recorded into the cache, so that the teacher need not write them."""

from collections.abc import Iterable, Sequence
from functools import cache as once
from hashlib import sha256
from math import inf

import numpy as np
import torch

from distill.formats.cache import ROW, Cache, Sample
from distill.formats.recording import Exchange
from distill.generate.batch import as_features
from distill.generate.scoring import scored
from distill.llamacpp import Model, Slot, open_slot
from distill.util.budget import Allowance
from distill.util.progress import progress
from distill.util.units import show_count

_SHARD_BYTES = 64 << 20
_LONGEST = 4096  # tokens
_JUDGED = 512
_JUDGED_EACH = 64


def copy_recorded(
    samples: Iterable[Sample],
    cache: Cache,
    allowance: Allowance,
    target: Model,
    layers: Sequence[int],
    threads: int,
    *,
    rescore: bool = False,
) -> int:
    """Counts the recorded tokens that are then in the cache, which may have had some before.

    For a head, the target reads each sample again for its states. To `rescore` is to replace the
    recorded distributions with the target's.
    """
    cached = {key_of(sample) for sample in cache.samples()}
    seen = set()
    length = min(target.trained_context, _LONGEST)
    reader = once(lambda: open_slot(target, length, threads))
    shard: list[Sample] = []
    rows = written = total = 0
    with progress("recorded") as advance:
        for whole in samples:
            sample = whole[:length]
            if not sample["role"].any() or (key := key_of(sample)) in seen:
                continue
            seen.add(key)
            tokens = int(np.count_nonzero(sample["role"]))
            if key in cached:
                total += tokens
                continue
            used = allowance.used(cache.written + written)
            if (used >= 1 and len(seen) > 2) or rows + len(sample) > cache.room:
                break
            if rescore:
                sample = scored(reader(), sample, int((sample["role"] > 0).argmax()))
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


def divergence(exchanges: Iterable[Exchange], target: Model, threads: int) -> float:
    """Gives the target's mean KL from the recorded distributions, at the start of some answers."""
    length = min(target.trained_context, _LONGEST)
    reader = open_slot(target, length, threads)
    losses: list[float] = []
    read = 0
    for exchange in exchanges:
        rows = exchange.answer[:_JUDGED_EACH]
        if len(tokens := [*exchange.prompt[:-1].tolist(), *rows["token"].tolist()]) > length:
            continue
        reader.rewind(0)
        logits = torch.tensor(reader.feed(tokens, len(rows)))
        own = logits.log_softmax(1).gather(1, torch.tensor(rows["top"].tolist()))
        losses += _kl(torch.tensor(rows["logprob"].tolist()), own).tolist()
        read += len(tokens)
        if len(losses) >= _JUDGED or read >= 2 * _LONGEST:
            break
    return float(np.mean(losses)) if losses else inf


def _kl(recorded: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
    """All tokens beyond the top ones count as one."""
    p, q = (torch.cat([x, 1 - x.sum(1, True)], 1).clamp(1e-6) for x in (recorded.exp(), own.exp()))
    return (p * (p / q).log()).sum(1)


def key_of(sample: Sample) -> bytes:
    return sha256(sample["token"].tobytes()).digest()


def _with_states(sample: Sample, reader: Slot, layers: Sequence[int], row: np.dtype) -> Sample:
    reader.context.taps.watch(layers)
    reader.rewind(0)
    reader.feed_for_states(sample["token"].tolist())
    rows = np.zeros(len(sample), row)
    rows[list(ROW.names or ())] = sample
    rows["features"] = as_features(torch.from_numpy(reader.states.at(layers, 0, len(sample))))
    return rows
