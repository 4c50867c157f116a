"""Writes one batch of conversations in lockstep, and keeps the teacher's distribution."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

from distill.formats.cache import ROW, TOP_K, Sample
from distill.generate.conversation import Conversation, Script
from distill.generate.engines import Engine
from distill.util.tokens import shared_prefix

_MOST_FED = 512  # tokens a step, over all sequences
_LEAST_WRITTEN = 32
_GROUP = 32  # tokens
_THIN = 6  # a batch ends when under one sequence in this many is left: small batches are slow


def _worth_going_on(live: list[Conversation], started: int) -> bool:
    """A thin batch ends early, but not before its longest prompts have had some answer."""
    return len(live) * _THIN >= started or any(
        np.count_nonzero(c.rows["role"]) < _LEAST_WRITTEN for c in live
    )


def likeliest(logits: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Gives the top tokens and log-probabilities. The best k lie in the k best groups."""
    ids = torch.arange(logits.shape[1], device=logits.device).expand_as(logits)
    if logits.shape[1] % _GROUP == 0 and (groups := logits.shape[1] // _GROUP) > TOP_K:
        best = logits.unflatten(1, (_GROUP, groups)).amax(1).topk(TOP_K, sorted=False).indices
        ids = (best[:, None] + groups * ids[:, :_GROUP, None]).flatten(1)
    values, places = logits.gather(1, ids).topk(TOP_K)
    logprob = values - logits.logsumexp(1, keepdim=True)
    return ids.gather(1, places).cpu().numpy(), logprob.cpu().numpy()


def as_features(states: torch.Tensor) -> np.ndarray:
    """Normalises them as a head first does, which also brings them within float16's range."""
    return functional.rms_norm(states, states.shape[-1:]).half().cpu().numpy()


def _keep_features(engine: Engine, live: list[Conversation]) -> None:
    features = as_features(engine.states)
    shared = np.broadcast_to(features, (len(live), *features.shape[1:]))  # a prefix's
    for conversation, rows in zip(live, shared, strict=True):
        conversation.rows["features"][conversation.fed - len(rows) : conversation.fed] = rows


def write_batch(
    engine: Engine,
    scripts: list[Script],
    length: int,
    ends: frozenset[int],
    rng: np.random.Generator,
    go_on: Callable[[int], bool],
    row_type: np.dtype = ROW,
) -> list[Sample]:
    """`go_on` is told how many tokens the teacher has written, and can end the batch early."""
    conversations = [Conversation(script, length, row_type) for script in scripts]
    live = list(conversations)
    prefix = live[0].unfed[
        : min(shared_prefix([c.unfed[:-1] for c in live]), _MOST_FED, length - 1)
    ]
    engine.start(prefix, len(live), length)
    for conversation in live:
        conversation.feed(len(prefix))
    if prefix and row_type != ROW:
        _keep_features(engine, live)
    written = 0
    while _worth_going_on(live, len(scripts)) and go_on(written):
        count = min(
            max(_MOST_FED // len(live), 1), length - live[0].fed, *(len(c.unfed) for c in live)
        )
        logits = engine.step([conversation.feed(count) for conversation in live])
        if row_type != ROW:
            _keep_features(engine, live)
        top, logprob = likeliest(logits)
        noise = rng.gumbel(size=logprob.shape)
        for row in reversed(range(len(live))):
            if not live[row].unfed:
                token = live[row].draw(top[row], logprob[row], noise[row], ends)
                live[row].write(token, top[row], logprob[row], ends)
                written += 1
            if live[row].finished:
                engine.drop(row)
                live[row] = live[-1]
                live.pop()
    return [sample for c in conversations if len(sample := c.sample())]
