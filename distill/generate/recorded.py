"""Puts answers that a server recorded into the cache, so that the teacher need not write them."""

from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256
from math import inf

import numpy as np
import torch

from distill.formats.cache import Cache
from distill.formats.recording import Exchange
from distill.formats.samples import Sample
from distill.generate.given import store
from distill.llamacpp import Model, open_slot
from distill.util.budget import Allowance

_LONGEST = 4096  # tokens
_JUDGED = 512
_JUDGED_EACH = 64


def copy_recorded(
    samples: Iterable[Sample],
    cache: Cache,
    allowance: Allowance,
    context: int,
    rescore: Callable[[Sample], Sample] | None,
) -> None:
    """Leaves out those that the cache has already. `rescore` gives the target's distributions."""
    seen = set(map(key_of, cache.samples()))

    def new() -> Iterator[list[Sample]]:
        for whole in samples:
            sample = whole[: min(context, _LONGEST)]
            if sample["role"].any() and (key := key_of(sample)) not in seen:
                seen.add(key)
                yield [rescore(sample) if rescore else sample]

    store(new(), cache, allowance, "recording")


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
