"""Scores a model on passages, against what its teacher gave for them."""

import math
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.resources import files

import numpy as np

from distill.eval.figures import interval
from distill.formats.pruning import Score, TextScore
from distill.llamacpp import Model, Slot
from distill.pruning.choosing.gguf_judge import log_softmax
from distill.pruning.texts import as_sample

_LIKELIEST = 256  # of the teacher's tokens are kept. The KL takes the rest as one.
_ROWS = 256  # of logits at a time


@dataclass
class Passage:
    tokens: list[int]
    start: int = 1  # The tokens from here on are scored.
    # The first model that reads it is the teacher, and leaves each place's tokens and logprobs.
    taught: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)


def own_passages(tokenizer: Model) -> dict[str, list[Passage]]:
    kinds = tomllib.loads((files("distill.data") / "comparing.toml").read_text("utf-8"))
    return {
        kind: [Passage(as_sample(text, tokenizer)["token"].tolist()) for text in texts]
        for kind, texts in kinds.items()
    }


def sums_of(slot: Slot, passage: Passage) -> np.ndarray:
    """Gives its count of tokens, and their summed loss, KL and agreement."""
    sums = np.zeros(4)
    for place, logits in enumerate(_logits(slot, passage)):
        own = log_softmax(np.nan_to_num(logits, copy=False))
        if place == len(passage.taught):
            count = min(_LIKELIEST, len(own))
            likeliest = own.argpartition(-count)[-count:]
            passage.taught.append((likeliest.astype(np.intc), own[likeliest]))
        tokens, taught = passage.taught[place]
        agrees = own[tokens[taught.argmax()]] == own.max()
        sums += 1, -own[passage.tokens[passage.start + place]], _kl(taught, own[tokens]), agrees
    return sums


def score_of(rows: np.ndarray) -> TextScore:
    """Takes the sums of each passage. The intervals are over passages."""
    tokens, *sums = rows.sum(0)
    losses, kls, shares = (interval(rows[:, [n, 0]], lambda s: s[0] / s[1]) for n in (1, 2, 3))
    low, high = (Score.of(*bounds) for bounds in zip(losses, kls, shares, strict=True))
    return TextScore(
        **Score.of(*(own / tokens for own in sums)).to_json(),
        tokens=int(tokens),
        perplexity_ci95=[low.perplexity, high.perplexity],
        kl_ci95=[low.kl, high.kl],
        agreement_ci95=[low.agreement, min(high.agreement, 1)],
    )


def _logits(slot: Slot, passage: Passage) -> Iterator[np.ndarray]:
    slot.rewind(0)
    read = passage.tokens[:-1]
    slot.feed(read[: passage.start - 1], 0)
    for start in range(passage.start - 1, len(read), _ROWS):
        yield from slot.feed(part := read[start : start + _ROWS], len(part))


def _kl(taught: np.ndarray, own: np.ndarray) -> float:
    chances = np.exp(taught, dtype=float)
    rest, own_rest = (max(1 - p.sum(), 1e-7) for p in (chances, np.exp(own, dtype=float)))
    return float(chances @ (taught - own)) + rest * math.log(rest / own_rest)
