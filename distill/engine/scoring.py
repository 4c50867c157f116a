"""Turns a row of logits into log-probabilities, so that no row has to be kept."""

from typing import NamedTuple

import numpy as np

_GROUP = 32  # tokens
_LEAST = -9999.0  # JSON has no minus infinity, and OpenAI gives this.


class Scored(NamedTuple):
    token: int
    logprob: float | None  # The first token of a prompt has none.
    top: list[int]  # the likeliest tokens, best first
    top_logprobs: list[float]


def scored(token: int, logits: np.ndarray | None, count: int) -> Scored:
    if logits is None:
        return Scored(token, None, [], [])
    top = _likeliest(logits, min(count, len(logits))).tolist() if count > 0 else []
    shifted = logits - (logits[top[0]] if top else logits.max())
    found = shifted[[token, *top]]
    own, *others = np.maximum(found - np.log(np.exp(shifted, out=shifted).sum()), _LEAST).tolist()
    return Scored(token, own, top, others)


def _likeliest(logits: np.ndarray, count: int) -> np.ndarray:
    """The best k tokens lie in the k best groups."""
    if (groups := len(logits) // _GROUP) > count:
        peaks = logits[: groups * _GROUP].reshape(_GROUP, groups).max(0)
        best = np.argpartition(peaks, -count)[-count:]
        rest = np.arange(groups * _GROUP, len(logits))
        ids = np.append(best + groups * np.arange(_GROUP)[:, None], rest)
    else:
        ids = np.arange(len(logits))
    ids = ids[np.argpartition(logits[ids], -count)[-count:]]
    return ids[np.argsort(-logits[ids], kind="stable")]
